"""Brings features of any kind, or the links alone, to a few dense columns. It reads no label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from robustopt_graph.propagation import as_tensor, with_values
from robustopt_io import Graph, Matrix

_SAMPLE = 50_000
"""Weights and directions are estimated from at most this many nodes."""
_DENSE = 0.3
"""Features whose columns have this mean share are not sparse at all. A Gaussian has 0.39."""
_FLOOR = 0.7
"""In sparse features, no unit is below this share of the median, or noise would be magnified."""


@dataclass(frozen=True)
class Reduction:
    """Weighs features by their columns' moments, and keeps their leading directions.

    One formula serves words and measurements, and it is continuous in the values. With ``d`` an
    entry's distance from its column's mean::

        unit  = E d^3 / E d^2
        share = E d^2 / unit^2
        u     = x / unit
        k     = sparsity min(knee |u_row|, half of the row's own unit)
        z     = (1 - log share) u^5 / (u^4 + k^4)

    Rows of ``z`` are then centred and brought to unit length. For a rare word the unit is 1 and
    the share is its document frequency, which gives TF-IDF; Gaussian columns are standardised.
    ``k``, and a floor under the units, grow from zero as the mean share falls. So the units of
    dense columns never matter, and in sparse features faint entries count for little. The row's
    unit bounds ``k``, since every word of a long text is faint beside the whole.

    Attributes:
        scale: One over each column's unit.
        rarity: Each column's soft inverse document frequency.
        mean: Each column's mean, in its unit.
        sparsity: From 0 for dense features to 1 for rare words.
        basis: The directions, ``[features, width]``.
        knee: That of a `Defence`. Without one, ``k`` is zero.
    """

    scale: Tensor
    rarity: Tensor
    mean: Tensor
    sparsity: float
    basis: Tensor
    knee: Tensor | None

    @classmethod
    @torch.no_grad()
    def fit(cls, x: Matrix, width: int, knee: Tensor | None = None) -> "Reduction":
        """Fit to what `features_of` returns."""
        sample = sampled(x)
        mean, square, cube = _moments(sample)
        unit = ratio(cube, square)
        share = ratio(square, unit**2)
        sparsity = max(1 - float(share.mean()) / _DENSE, 0)
        scale = ratio(1, np.maximum(unit, _FLOOR * sparsity * np.median(unit)))
        rarity = 1 + np.log((1 + x.shape[0]) / (1 + x.shape[0] * share))
        scaling, weights, centre = (torch.tensor(v).float() for v in (scale, rarity, mean * scale))
        weighing = cls(scaling, weights, centre, sparsity, torch.empty(0), knee)
        return replace(weighing, basis=_directions(*weighing._weighted(as_tensor(sample)), width))

    def __call__(self, x: Tensor) -> Tensor:
        """Reduce a dense or a sparse tensor."""
        parts = map(self._weighted, _chunks(x))
        return torch.cat([(z @ self.basis - c @ self.basis) / length for z, c, length in parts])

    def averaged(self, x: Tensor, vectors: Tensor) -> Tensor:
        """Return the mean of the columns' vectors, each weighted by the row's entry in its unit.

        Columns are centred as far as they are dense, so words give their mean vector.
        """
        parts, c = map(self._faded, _chunks(x)), (1 - self.sparsity) * self.mean
        return torch.cat(
            [(u @ vectors - c @ vectors) / (_summed(torch.abs, u, c) + 0.1) for u in parts]
        )

    def _weighted(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return ``z``, as sparse as ``x``, the centre of its rows, and their distances from it."""
        z, centre = _rescaled(self._faded(x), self.rarity), self.mean * self.rarity
        return z, centre, _distances(z, centre)

    def _faded(self, x: Tensor) -> Tensor:
        u = _rescaled(x, self.scale)
        if self.knee is None or not self.sparsity:
            return u
        length = _distances(u.detach(), self.mean)
        unit = (_summed(lambda d: d.abs() ** 3, u.detach(), self.mean) + 0.001) / length.square()
        return _shrunk(u, self.sparsity * torch.minimum(self.knee * length, unit / 2))


def features_of(graph: Graph) -> Matrix:
    """Return the features. Without any, the links stand in for them.

    They are stored sparse if most are zero, which changes the speed and not the result.
    """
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


def structure(graph: Graph, width: int = 32, rounds: int = 8) -> Tensor:
    """Return the leading eigenvectors of the adjacency matrix, weighted by their eigenvalues.

    Adding the mean degree to each degree keeps tiny components from taking them all (Qin and
    Rohe, 2013).
    """
    strength = graph.weighted.sum(axis=1)
    damping = sp.diags_array(np.float32(strength + strength.mean() + 1e-6) ** -0.5)
    links = as_tensor(sp.csr_array(damping @ graph.weighted @ damping))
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


def levelled(x: Tensor) -> Tensor:
    """Centre the rows, and bring all but the shortest close to unit length."""
    x = x - x.mean(0)
    squares = torch.linalg.vector_norm(x, dim=1, keepdim=True).square()
    return x * (squares + 0.1 * squares.mean() + 1e-30).rsqrt()


def sampled(x: Matrix) -> Matrix:
    """Return the rows from which weights and directions are estimated."""
    if x.shape[0] <= _SAMPLE:
        return x
    return x[np.sort(np.random.default_rng(0).choice(x.shape[0], _SAMPLE, replace=False))]


def _directions(z: Tensor, centre: Tensor, length: Tensor, width: int) -> Tensor:
    """Return the leading directions of ``(z - centre) / length``, without making it dense."""
    across = z.t().to_sparse_csr() if z.is_sparse_csr else z.T
    rank, start = min(width, *z.shape), torch.Generator().manual_seed(0)
    basis = torch.randn(z.shape[1], rank + 10, generator=start, dtype=torch.float32)
    for _ in range(4):
        rows = (z @ basis - centre @ basis) / length.square()
        basis = torch.linalg.qr(across @ rows - centre[:, None] * rows.sum(0)).Q
    rows = (z @ basis - centre @ basis) / length
    return basis @ torch.linalg.eigh((rows.T @ rows).double())[1].flip(1)[:, :rank].float()


def _moments(x: Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each column's mean, and the mean square and the mean cube of its distances from it."""
    if isinstance(x, np.ndarray):
        mean = x.mean(0, dtype=np.float64)
        away = np.abs(x - mean)
        square, cube = np.einsum("ij,ij->j", away, away), np.einsum("ij,ij,ij->j", away, away, away)
    else:
        total = partial(np.bincount, x.indices, minlength=x.shape[1])
        mean, zeros = total(x.data) / x.shape[0], x.shape[0] - total()
        away = np.abs(x.data - mean[x.indices])
        square, cube = (total(away**power) + zeros * np.abs(mean) ** power for power in (2, 3))
    return mean, square / x.shape[0], cube / x.shape[0]


def _chunks(x: Tensor) -> Sequence[Tensor]:
    return [x] if x.is_sparse_csr else x.split(_SAMPLE)


def _rescaled(x: Tensor, scale: Tensor) -> Tensor:
    return with_values(x, x.values() * scale[x.col_indices()]) if x.is_sparse_csr else x * scale


def _distances(x: Tensor, centre: Tensor) -> Tensor:
    """Return each row's distance from a point, ``[rows, 1]``, kept a little above zero."""
    return (_summed(torch.square, x, centre) + 0.01).sqrt()


def _summed(size: Callable[[Tensor], Tensor], x: Tensor, centre: Tensor) -> Tensor:
    """Return each row's sum of ``size(x - centre)``, ``[rows, 1]``, without making it dense."""
    if not x.is_sparse_csr:
        return size(x - centre).sum(1, keepdim=True)
    at = centre[x.col_indices()]
    gains = with_values(x, size(x.values() - at) - size(at))
    return (gains @ torch.ones_like(centre)[:, None] + size(centre).sum()).clamp_min(0)


def _shrunk(x: Tensor, knee: Tensor) -> Tensor:
    """Return ``x^5 / (x^4 + knee^4)``, with a knee for each row.

    The gradient in ``x`` passes through unchanged, or its flatness at zero would blind an attack.
    The power is fixed: trained, it rises until the knee is a threshold that noise can cross.
    """
    if x.is_sparse_csr:
        knee = knee[:, 0].repeat_interleave(x.crow_indices().diff())
        return with_values(x, _shrunk(x.values(), knee))
    return x - x.detach() / (1 + (x.detach() / knee).square().square())


def ratio(above: np.ndarray | float, below: np.ndarray) -> np.ndarray:
    """Divide, and give a column that never varies no weight."""
    return above / np.where(below > 1e-30, below, np.inf)
