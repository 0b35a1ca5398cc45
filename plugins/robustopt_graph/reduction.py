"""Brings features of any kind, or the links alone, to a few dense columns. It reads no label."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from robustopt_graph.graph import Graph, Matrix
from robustopt_graph.propagation import as_tensor

_SAMPLE = 50_000
"""Directions are estimated from at most this many nodes."""


@dataclass(frozen=True)
class Reduction:
    """Weighs features, so that no column's unit matters, and keeps their leading directions.

    Features that are mostly zero count as words: TF-IDF, with each node scaled to unit length.
    Others are standardised.

    Attributes:
        scale: Multiplies each column.
        centre: Taken from dense features first; None for words.
        basis: The directions times ``scale``, ``[features, width]``.
    """

    scale: Tensor
    centre: Tensor | None
    basis: Tensor

    @classmethod
    def fit(cls, x: Matrix, width: int) -> "Reduction":
        """Fit to what `features_of` returns."""
        sample = x[_some(x.shape[0])] if x.shape[0] > _SAMPLE else x
        if not isinstance(x, np.ndarray):
            used = np.bincount(x.indices, minlength=x.shape[1])
            typical = np.bincount(x.indices, abs(x.data), x.shape[1]) / np.maximum(used, 1)
            rarity = 1 + np.log((1 + x.shape[0]) / (1 + used))
            scale, centre = _ratio(rarity, typical), None
            weighted = normalize(sp.csr_array(sample * scale))
        else:
            scale = _ratio(1, sample.std(0, dtype=np.float64))
            centre = torch.tensor(sample.mean(0, dtype=np.float64)).float()
            weighted = (sample - centre.numpy()) * scale
        rank = min(width, *weighted.shape)
        directions = randomized_svd(weighted, rank, n_iter=3, random_state=0)[2]
        return cls(torch.tensor(scale), centre, torch.tensor(directions.T * scale[:, None]))

    def __call__(self, x: Tensor) -> Tensor:
        """Reduce a dense or a sparse tensor."""
        if self.centre is not None:
            return (x - self.centre) @ self.basis
        return x @ self.basis * ((x * x) @ self.scale.square()[:, None]).clamp_min(1e-20).rsqrt()


def features_of(graph: Graph) -> Matrix:
    """Return the features, sparse if most are zero. Without any, the links stand in for them."""
    x = graph.features
    if x is None:
        return structure(graph).numpy()
    used = np.count_nonzero(x if isinstance(x, np.ndarray) else x.data)
    if 2 * used >= x.shape[0] * x.shape[1]:
        return x if isinstance(x, np.ndarray) else x.toarray()
    x = sp.csr_array(x, copy=True)
    x.sum_duplicates()
    x.eliminate_zeros()
    return x


def without_noise_floor(x: np.ndarray) -> np.ndarray:
    """Zero the faint entries, if the matrix is a few strong ones a row on a floor of noise.

    The floor must cover most entries and hold under 5% of the energy, and most columns must rise
    above it, so that a column in small units is never taken for noise.
    """
    sizes = np.abs(x[:: 1 + len(x) // 2000], dtype=np.float64)
    energy = np.square(sizes)
    floor = (energy * sizes).sum() / (4 * energy.sum() + 1e-300)
    faint = (sizes > 0) & (sizes < floor)
    spread = (sizes >= floor).any(0).mean()
    if faint.mean() > 0.5 and energy[faint].sum() < 0.05 * energy.sum() and spread > 0.5:
        return np.where(np.abs(x) < floor, np.float32(0), x)
    return x


def reduced(graph: Graph, width: int) -> Tensor:
    """Return the nodes' `Reduction`, ``[nodes, width]`` or narrower."""
    x = features_of(graph)
    return Reduction.fit(x, width)(as_tensor(x))


def structure(graph: Graph, width: int = 32, rounds: int = 8) -> Tensor:
    """Return the leading eigenvectors of the adjacency matrix, weighted by their eigenvalues.

    Adding the mean degree to each degree keeps tiny components from taking them all (Qin and
    Rohe, 2013).
    """
    damping = sp.diags_array(np.float32(graph.degree + graph.degree.mean() + 1e-6) ** -0.5)
    links = as_tensor(sp.csr_array(damping @ graph.adjacency @ damping))
    start = torch.Generator().manual_seed(0)
    basis = torch.randn(len(graph), width + 8, generator=start, dtype=torch.float32)
    for _ in range(rounds):
        for _ in range(3):
            basis = torch.addmm(basis, links, basis, beta=0.3)
        basis = basis @ whitening(basis)
    values, rotation = torch.linalg.eigh(basis.T @ (links @ basis))
    return basis @ (rotation * values.where(values > 0.01, 0).square()).flip(1)[:, :width]


def whitening(x: Tensor, ridge: float = 1e-6) -> Tensor:
    """Return ``W`` with ``W^T (x^T x + r I) W = I``; ``r`` is ``ridge`` mean eigenvalues."""
    values, directions = torch.linalg.eigh((x.T @ x).double())
    return (directions * (values.clamp_min(0) + ridge * values.mean() + 1e-20).rsqrt()).to(x.dtype)


def _some(nodes: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(nodes, _SAMPLE, replace=False))


def _ratio(above: np.ndarray | float, below: np.ndarray) -> np.ndarray:
    """Divide, and give a column that never varies no weight."""
    return (above / np.where(below > 1e-30, below, np.inf)).astype(np.float32)
