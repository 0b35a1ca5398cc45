"""Spreads values over a graph's edges."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from robustopt_io import Graph, Matrix

Gate = Callable[[Tensor, Tensor], Tensor]
"""``gate(products, weights)`` gives each edge a factor, from the inner product of its ends."""


class Step(Protocol):
    """Multiplies ``[nodes, width]`` values by ``S = D^-1/2 (A + I) D^-1/2``; ``A`` is weighted."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def gated(self, z: Tensor, gate: Gate) -> Callable[[Tensor], Tensor]:
        """Return the step with each edge of ``A`` scaled by the gate of its ends' rows of ``z``."""


@dataclass(frozen=True)
class _SparseStep:
    graph: Graph

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix @ x

    def gated(self, z: Tensor, gate: Gate) -> Callable[[Tensor], Tensor]:
        links = as_tensor(self.graph.weighted)
        products = torch.sparse.sampled_addmm(links, z, z.T, beta=0).values()
        links = with_values(links, links.values() * gate(products, links.values()))
        scale = (links @ torch.ones_like(z[:, :1]) + 1).rsqrt()
        return lambda x: (y := scale * x).addmm(links, y).mul_(scale)

    @cached_property
    def _matrix(self) -> Tensor:
        return as_tensor(smoothing_matrix(self.graph))


class WeightedStep:
    """A slower step that is differentiable in the edges' weights and in what gates them."""

    def __init__(self, edges: Tensor, weights: Tensor, nodes: int) -> None:
        self._edges, self._weights, self._nodes = edges, weights, nodes
        (self._source, self._target), self._shares = gcn_norm(edges, weights, nodes)

    def __call__(self, x: Tensor) -> Tensor:
        sent = self._shares[:, None] * x.index_select(0, self._source)
        return torch.zeros_like(x).index_add(0, self._target, sent)

    def gated(self, z: Tensor, gate: Gate) -> Callable[[Tensor], Tensor]:
        source, target = (z.index_select(0, ends) for ends in self._edges)
        factors = gate((source * target).sum(1), self._weights)
        return WeightedStep(self._edges, self._weights * factors, self._nodes)


def smoothing_matrix(graph: Graph) -> sp.csr_array:
    """Return ``S``."""
    edges, weights = gcn_norm(graph.edge_index, torch.tensor(graph.weighted.data), len(graph))
    return sp.csr_array((weights.numpy(), edges.int().numpy()), shape=graph.adjacency.shape)


def step_of(graph: Graph) -> Step:
    return _SparseStep(graph)


def hops(step: Callable[[Tensor], Tensor], x: Tensor, depth: int) -> Iterator[Tensor]:
    """Yield ``x``, ``S x`` and so on up to ``S^depth x``."""
    yield x
    for _ in range(depth):
        yield (x := step(x))


def as_tensor(matrix: Matrix) -> Tensor:
    """Return a matrix as a tensor, sparse if it is sparse."""
    with warnings.catch_warnings():
        # Torch calls its sparse rows a beta, and remarks on read-only arrays; we only read them.
        warnings.simplefilter("ignore", UserWarning)
        if isinstance(matrix, np.ndarray):
            return torch.from_numpy(matrix)
        parts = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        return torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=False)  # type: ignore[call-arg, arg-type]


def with_values(matrix: Tensor, values: Tensor) -> Tensor:
    """Return a sparse tensor with the same pattern and other values."""
    pattern = matrix.crow_indices(), matrix.col_indices()
    return torch.sparse_csr_tensor(*pattern, values, matrix.shape, check_invariants=False)
