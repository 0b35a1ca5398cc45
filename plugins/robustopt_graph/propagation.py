"""Spreads values over a graph's edges."""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from robustopt_graph.graph import Graph, Matrix

Step = Callable[[Tensor], Tensor]
"""Multiplies ``[nodes, width]`` values by ``S = D^-1/2 (A + I) D^-1/2``."""


def smoothing_matrix(graph: Graph) -> sp.csr_array:
    """Return ``S``."""
    edges, weights = gcn_norm(graph.edge_index, num_nodes=len(graph), dtype=torch.float32)
    return sp.csr_array((weights.numpy(), edges.int().numpy()), shape=graph.adjacency.shape)


def step_of(graph: Graph) -> Step:
    return as_tensor(smoothing_matrix(graph)).matmul


def weighted_step(edges: Tensor, weights: Tensor, nodes: int) -> Step:
    """Return a step that is differentiable in the edges' weights."""
    (source, target), weights = gcn_norm(edges, weights, nodes)
    return lambda x: torch.zeros_like(x).index_add(0, target, weights[:, None] * x[source])


def hops(step: Step, x: Tensor, depth: int) -> Iterator[Tensor]:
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
