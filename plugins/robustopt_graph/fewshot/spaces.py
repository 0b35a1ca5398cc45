"""What the experts know of a graph before they see a label."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt_graph.backbones.agreement import WIDE, Agreement, reducer
from robustopt_graph.backbones.hop_mix import HopMix, Views
from robustopt_graph.defence import Defence
from robustopt_graph.limits import require_memory
from robustopt_graph.propagation import Step, as_tensor, step_of
from robustopt_graph.reduction import features_of, structure
from robustopt_io import Graph

_NARROW = 64
"""Up to this many columns are kept as they are, since a rule may rest on one of them."""
_DEEP = 8
_COLUMNS, _ROWS = 32, 20_000
REFERENCES = 512


class Spaces:
    """Label-free descriptions of each node. With ``S`` the gated step of `HopMix`::

        own  = X, reduced or standardised
        mean = D^-1 A X, on the 64 leading columns, for each direction and sign of edge
        near = unit(S X)
        far  = unit(S^2 X)

    ``unit`` centres the rows and scales each to length 1. Without features, ``X`` is 64
    eigenvectors of the graph, and ``(unit . S)^8`` of the same, half whitened. Scaling at every
    hop keeps hubs and tight clusters from taking the variance.

    Args:
        graph: The graph. Its labels are not read.
        fitted: The graph's `Agreement`, or the `Defence` with which to find it.

    Attributes:
        spread: The step ``S``.
        order: A fixed random rank for each node, which decides folds and samples.
        shuffled: The nodes in that order.
        references: The nodes on which scores are brought to one scale.
        traits: What the pool's prior is told of the graph, each from 0 to 1.
    """

    @torch.no_grad()
    def __init__(self, graph: Graph, fitted: Agreement | Defence) -> None:
        require_memory("The default model", _floats(graph))
        step = step_of(graph)
        x = None if graph.features is None else features_of(graph)
        self.narrow = narrow = x is not None and x.shape[1] <= _NARROW
        self.spread: Callable[[Tensor], Tensor] = step
        if x is None:
            self.own, linked = _places(graph, step), 0.0
        else:
            if isinstance(fitted, Defence):
                fitted = Agreement(graph, as_tensor(x), step, reducer(graph, x, fitted), fitted)
            own, linked, self.spread = fitted.reduce(as_tensor(x)), fitted.linked, fitted.spread
            self.own = _standardised(as_tensor(x).to_dense()) if narrow else _unit(own)
            del own
        self.links, self.relations, self.has_features = (
            graph.weighted,
            graph.relations,
            x is not None,
        )
        strengths = torch.from_numpy(
            np.stack([links.sum(1) for links in self.relations], 1)
        ).float()
        degrees, several = [strengths.log1p()], len(self.relations)
        if several > 1:
            degrees.append(F.normalize(strengths, p=1))
        self.degree = _standardised(torch.cat(degrees, 1)) * several**0.5
        means = [
            as_tensor(links) @ self.own[:, : _NARROW // several] / strength[:, None].clamp_min(1e-9)
            for links, strength in zip(self.relations, strengths.T, strict=True)
        ]
        self.mean = means[0] if several == 1 else torch.stack(means, -1).flatten(1)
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
        self.order = np.random.default_rng(0).permutation(len(graph))
        self.shuffled = self.order.argsort()
        self.references = self.shuffled[:REFERENCES]
        sparsity = 8 / (8 + float(graph.degree.mean()))
        self.traits = [float(x is not None), float(narrow), linked, sparsity]

    def __len__(self) -> int:
        return len(self.order)

    def ridge_inputs(self, z: Tensor) -> list[list[Tensor]]:
        """Return what each ridge regression reads, given the nodes' embeddings."""
        own, degree = self.own, self.degree
        return [[z], [own], [own, self.mean, degree], [own, self.near, self.far, degree]]


@torch.no_grad()
def prepare(graph: Graph, fitted: Views | Defence | None = None) -> tuple[Tensor, Spaces]:
    """Return the views of `HopMix` and the spaces, from the given encoder or from a new one."""
    require_memory("The default model", max(HopMix().floats(graph), _floats(graph)))
    x = features_of(graph)
    encoder = fitted if isinstance(fitted, Views) else Views(graph, x, fitted or Defence.of())
    agreement = encoder.agreement(as_tensor(x), step_of(graph))
    views = encoder.stacked(as_tensor(x), agreement)
    del x
    return views, Spaces(graph, agreement)


def _floats(graph: Graph) -> int:
    return (5 * min(graph.width, WIDE) + 700) * len(graph) + 6 * graph.adjacency.nnz


def _places(graph: Graph, step: Step) -> Tensor:
    x = _unit(structure(graph, _NARROW))
    deep = _unit(x / (x.square().mean(0) + 1e-12) ** 0.25)
    for _ in range(_DEEP):
        deep = _unit(step(deep))
    return _unit(torch.cat([x, deep], 1))


def _unit(x: Tensor) -> Tensor:
    x = x - x.mean(0)
    return F.normalize(x, eps=1e-6, out=x)


def _standardised(x: Tensor) -> Tensor:
    """Give the columns one variance, and the rows a mean square length of 1."""
    x = x.double() - x.double().mean(0)
    deviation = x.square().mean(0).sqrt().clamp_min(1e-30)
    return (x / deviation).clamp(-6, 6).float() / x.shape[1] ** 0.5
