"""What the experts know of a graph before they see a label."""

from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt_graph.backbones.hop_mix import WIDE, HopMix, Views
from robustopt_graph.graph import Graph
from robustopt_graph.limits import require_memory
from robustopt_graph.propagation import as_tensor, hops, step_of
from robustopt_graph.reduction import features_of, structure

_NARROW = 64
"""Up to this many columns are kept as they are, since a rule may rest on one of them."""
_DEEP = 8
_COLUMNS, _ROWS = 32, 20_000
_REFERENCES = 512


class Spaces:
    """Label-free descriptions of each node. With ``S`` the gated step of `HopMix`::

        own  = X, reduced or standardised
        mean = D^-1 A X, on the 64 leading columns
        near = unit(S X)
        far  = unit(S^2 X)
        deep = (unit . S)^8 of the 64 leading columns of X, half whitened

    ``unit`` centres the rows and scales each to length 1. Doing so at every hop keeps hubs and
    tight clusters from taking the variance.

    Args:
        graph: The graph. Its labels are not read.
        encoder: `HopMix`, fitted to it. By default it is fitted here.

    Attributes:
        spread: The step ``S``.
        order: A fixed random rank for each node, which decides folds and samples.
        references: The nodes on which scores are brought to one scale.
        traits: What the pool's prior is told of the graph, each from 0 to 1.
    """

    @torch.no_grad()
    def __init__(self, graph: Graph, encoder: Views | None = None) -> None:
        require_memory("The default model", _floats(graph))
        featured, step = graph.features is not None, step_of(graph)
        x = features_of(graph) if featured else structure(graph, _NARROW).numpy()
        encoder = encoder or Views(graph, x if featured else features_of(graph), step)
        own = encoder.reduce(as_tensor(x))
        self.spread = encoder.gated(own, step)[1] if featured else step
        leading = _unit(own[:, :_NARROW])
        leading = _unit(leading / (leading.square().mean(0) + 1e-12) ** 0.25)
        (self.deep,) = deque(hops(lambda z: _unit(self.spread(z)), leading, _DEEP), 1)
        self.narrow = narrow = featured and x.shape[1] <= _NARROW
        self.own = _standardised(as_tensor(x).to_dense()) if narrow else _unit(own)
        del own, leading
        self.links = graph.weighted
        strength = torch.from_numpy(self.links.sum(1)).float()[:, None]
        self.degree = _standardised(strength.log1p())
        self.mean = as_tensor(self.links) @ self.own[:, :_NARROW] / strength.clamp_min(1e-9)
        self.mean /= (self.mean - self.mean.mean(0)).square().sum(1).mean().sqrt() + 1e-9
        # Spreading a few columns at a time, and keeping 16 bits, saves memory.
        self.near, self.far = (torch.empty_like(self.own, dtype=torch.half) for _ in range(2))
        for start in range(0, self.own.shape[1], _COLUMNS):
            columns = slice(start, start + _COLUMNS)
            hop = self.own[:, columns].contiguous()
            for kept in self.near, self.far:
                hop = self.spread(hop)
                kept[:, columns] = hop - hop.mean(0)
        for rows in *self.near.split(_ROWS), *self.far.split(_ROWS):
            rows.copy_(F.normalize(rows.float(), eps=1e-6))
        self.place = _unit(self.spread(encoder.place))
        self.order = np.random.default_rng(0).permutation(len(graph))
        self.references = np.flatnonzero(self.order < _REFERENCES)
        sparsity = 8 / (8 + float(graph.degree.mean()))
        self.traits = [float(featured), float(narrow), featured * encoder.linked, sparsity]

    def __len__(self) -> int:
        return len(self.order)


@torch.no_grad()
def prepare(graph: Graph, encoder: Views | None = None) -> tuple[Tensor, Spaces]:
    """Return the views of `HopMix` and the spaces, from one fit or from the given encoder."""
    require_memory("The default model", max(HopMix().floats(graph), _floats(graph)))
    x, step = features_of(graph), step_of(graph)
    encoder = encoder or Views(graph, x, step)
    views = encoder(as_tensor(x), step)
    del x, step
    return views, Spaces(graph, encoder)


def _floats(graph: Graph) -> int:
    return (5 * min(graph.width, WIDE) + 700) * len(graph) + 6 * graph.adjacency.nnz


def _unit(x: Tensor) -> Tensor:
    x = x - x.mean(0)
    return F.normalize(x, eps=1e-6, out=x)


def _standardised(x: Tensor) -> Tensor:
    """Give the columns one variance, and the rows a mean square length of 1."""
    x = x.double() - x.double().mean(0)
    deviation = x.square().mean(0).sqrt().clamp_min(1e-30)
    return (x / deviation).clamp(-6, 6).float() / x.shape[1] ** 0.5
