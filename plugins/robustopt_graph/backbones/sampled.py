"""Two-layer GraphSAGE and GCN, on a fixed sample of each node's neighbourhood."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn
from torch_geometric.nn import SAGEConv
from torch_geometric.nn.aggr import Aggregation

import robustopt as ro
from robustopt_graph.classical import classical
from robustopt_graph.propagation import as_tensor, smoothing_matrix
from robustopt_graph.reduction import features_of
from robustopt_io import Graph, as_graph


@dataclass(frozen=True)
class Neighbourhoods:
    """Indexing it by nodes gives the features of their sampled trees, ``[..., tree, width]``.

    Attributes:
        x: The features of every node.
        neighbours: ``[nodes, fanout]``.
        depth: The levels below the root, which comes first.
        scale: Multiplies each root's tree.
    """

    x: Tensor
    neighbours: Tensor
    depth: int
    scale: Tensor

    def __getitem__(self, nodes: Tensor) -> Tensor:
        levels = [nodes[..., None]]
        for _ in range(self.depth):
            levels.append(self.neighbours[levels[-1]].flatten(-2))
        return self.x[torch.cat(levels, -1)] * self.scale[nodes, None, None]


class _Sampled(ro.Settings):
    hidden: PositiveInt = 32
    fanout: PositiveInt = 5
    width: PositiveInt = 64

    def _features(self, graph: Graph) -> Tensor:
        raw = features_of(graph)
        x = classical(raw, self.width)(as_tensor(raw))
        return F.normalize(x - x.mean(0))


class GraphSAGE(_Sampled):
    """GraphSAGE (Hamilton et al., 2017). An isolated node is its own neighbour.

    Attributes:
        aggregator: The mean of the neighbours, or the maximum after a layer of their own.
        hidden: Width of the first layer.
        fanout: Neighbours sampled for each node, at each of the two levels.
        width: The features are reduced to this many columns first.
    """

    aggregator: Literal["mean", "pool"] = "mean"

    def prepare(self, data: Any) -> Neighbourhoods:
        graph = as_graph(data)
        links = graph.adjacency + sp.diags_array(np.float32(graph.degree == 0))
        neighbours = _sample(sp.csr_array(links), self.fanout)
        return Neighbourhoods(self._features(graph), neighbours, 2, torch.ones(len(graph)))

    def build(self, inputs: Neighbourhoods, outputs: int) -> nn.Module:
        pool = self.aggregator == "pool"
        widths = pairwise((inputs.x.shape[1], self.hidden, outputs))
        layers = [SAGEConv(*pair, aggr=_Siblings(pool), project=pool) for pair in widths]
        return _Tree(layers, self.fanout)


class GCN(_Sampled):
    """GCN (Kipf and Welling, 2017), ``S relu(S X W) V``.

    The inner ``S`` is exact, and the outer one an unbiased sample.

    Attributes:
        hidden: Width of the first layer.
        fanout: Neighbours sampled for each node.
        width: The features are reduced to this many columns first.
    """

    def prepare(self, data: Any) -> Neighbourhoods:
        graph = as_graph(data)
        matrix = smoothing_matrix(graph)
        x = as_tensor(matrix) @ self._features(graph)
        # A ReLU layer without a bias commutes with a positive factor, so the inputs can carry it.
        return Neighbourhoods(x, _sample(matrix, self.fanout), 1, torch.tensor(matrix.sum(axis=1)))

    def build(self, inputs: Neighbourhoods, outputs: int) -> nn.Module:
        first = nn.Linear(inputs.x.shape[1], self.hidden, bias=False)
        last = SAGEConv(self.hidden, outputs, aggr=_Siblings(False), root_weight=False)
        return nn.Sequential(first, nn.ReLU(), _Tree([last], self.fanout))


class _Tree(nn.Module):
    """Runs layers from the leaves up. Node ``i`` has the children ``f i + 1`` to ``f i + f``."""

    def __init__(self, layers: list[SAGEConv], fanout: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.fanout = fanout

    def forward(self, x: Tensor) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = x.relu() if depth else x
            children = torch.arange(x.shape[-2] - 1, device=x.device)
            edges = torch.stack([children + 1, children // self.fanout])
            x = layer((x, x[..., : len(children) // self.fanout, :]), edges)
        return x[..., 0, :]


class _Siblings(Aggregation):
    """Aggregates equal runs of messages by a reshape, which unlike a scatter works under vmap."""

    def __init__(self, largest: bool) -> None:
        super().__init__()
        self.largest = largest

    def forward(self, x: Tensor, *_: Any, dim_size: int, **__: Any) -> Tensor:
        x = x.unflatten(-2, (dim_size, -1))
        return x.amax(-2) if self.largest else x.mean(-2)


def _sample(matrix: sp.csr_array, count: int) -> Tensor:
    """Draw columns of each row in proportion to its entries, evenly spaced from a random start."""
    matrix.eliminate_zeros()
    totals = np.concatenate([[0], matrix.data.cumsum(dtype=np.float64)])
    first, last = matrix.indptr[:-1, None], matrix.indptr[1:, None]
    places = (torch.rand(matrix.shape[0], 1).numpy() + np.arange(count)) / count
    found = totals.searchsorted(totals[first] + places * (totals[last] - totals[first]), "right")
    return torch.from_numpy(matrix.indices[(found - 1).clip(first, last - 1)]).long()
