"""Ridge regressions from a node's features to its vector, which the heads teach."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from robustopt_tail import neighbours
from robustopt_tail.geometry import lengths, unit
from robustopt_tail.origin import repeats_features
from robustopt_tail.problem import Problem

OWN_SHARE = 0.4
"""The weight of a node's own features, beside the rest for its neighbours'."""

_COMPONENTS, _SWEEPS, _SIGNIFICANT = 128, 3, 3.5
_FEWEST_HEADS, _MOST_TEACHERS = 20, 20_000
_PENALTIES = np.logspace(-2, 3, 6)


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """Reduces features to at most 128 components, and maps those to the vectors' space.

    Attributes:
        projection: ``[features, components]``.
        shift: Subtracted after the projection, to centre the measurements.
        mean: The mean of the reduced rows.
        alone: ``[components, width]``, from a node's own features to its centred direction.
        linked: The same from features that are smoothed over the links.
    """

    projection: np.ndarray
    shift: np.ndarray
    mean: np.ndarray
    alone: np.ndarray
    linked: np.ndarray

    @classmethod
    def fit(cls, standard: Problem, seed: int) -> tuple["FeatureMap", np.ndarray]:
        """Return the map, and what it predicts for each node from the smoothed features.

        Those are three sweeps of ``s = 0.4 f + 0.6 W s``. Leave-one-out error sets the ridge.
        """
        features = sp.csr_array(standard.features)
        projection, shift = _projection(features, seed)
        present, rows = _present(features), _softened(features @ projection - shift)
        mean = (present * rows).sum(0) / max(int(present.sum()), 1)
        own = present * (rows - mean)
        related = _related(standard.links, own) & (not repeats_features(standard, own))
        spread, smooth = neighbours.spreading(standard.links), own * related
        for _ in range(_SWEEPS):
            smooth = OWN_SHARE * own * related + (1 - OWN_SHARE) * neighbours.product(
                spread, smooth
            )

        enough = len(standard.heads) >= _FEWEST_HEADS
        teachers = standard.heads if enough else np.flatnonzero(standard.known)
        teachers = np.random.default_rng(seed).permutation(teachers)[:_MOST_TEACHERS]
        wanted = unit(standard.x[teachers])
        alone, linked = (_ridge(inputs[teachers], wanted) for inputs in (own, smooth))
        # Without enough heads the tails teach, and would only be taught their own vectors back.
        linked *= related[:, None] * enough
        return cls(projection, shift, mean, alone, linked), smooth @ linked

    @property
    def weight(self) -> float:
        """How much `linked` counts beside 1 for links: 1/12 for each component in use, up to 2.

        Features that span a few directions must not drown the many that links span.
        """
        return min(int(self.linked.any(1).sum()) / 12, 2.0)

    def reduced(self, rows: np.ndarray | sp.csr_array) -> np.ndarray:
        """Return the components of rows of features. A row of zeros says nothing, and stays so."""
        return _present(rows) * (_softened(rows @ self.projection - self.shift) - self.mean)


def _present(rows: np.ndarray | sp.csr_array) -> np.ndarray:
    return (np.asarray(abs(rows).sum(1)) > 0).reshape(-1, 1)


def _softened(x: np.ndarray) -> np.ndarray:
    """Return ``x / sqrt(|x|^2 + 0.1)``: long texts count as short ones; numbers keep order."""
    return (x / np.sqrt(lengths(x) ** 2 + 0.1)).astype(np.float32)


def _projection(features: sp.csr_array, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Weigh rare flags and counts as tf-idf does, standardise the rest, and take the SVD."""
    count, x = features.shape[0], features.astype(float)
    filled, mean = (x != 0).sum(0), x.mean(0)
    squares = x.power(2).sum(0)
    deviation = np.sqrt((squares / count - mean**2).clip(0))
    rare = (filled < count / 2) & ((x < 0).sum(0) == 0)
    size = np.where(rare, np.sqrt(squares / filled.clip(1)), deviation)
    varies = deviation > 1e-6 * np.abs(mean)
    weight = np.where(rare, 1 + np.log((1 + count) / (1 + filled)), 1)
    scale, centre = varies * weight / np.where(varies, size, 1), np.where(rare, 0, mean)
    dense = (x[:, np.flatnonzero(~rare)].toarray() - mean[~rare]) * scale[~rare]
    flags = x[:, np.flatnonzero(rare)] @ sp.diags_array(scale[rare]) if rare.any() else None
    scaled = dense if flags is None else sp.csr_array(sp.hstack([dense, flags]))
    width = min(_COMPONENTS, *x.shape)
    axes = randomized_svd(normalize(scaled), width, n_iter=3, random_state=seed % 2**32)[2].T
    typical = np.sqrt(np.square(scaled @ axes).sum() / count) or 1
    projection = scale[:, None] * axes[np.argsort(np.argsort(rare, kind="stable"))] / typical
    return projection, centre @ projection


def _related(links: sp.csr_array, x: np.ndarray) -> np.ndarray:
    """Tell which columns agree across links: ``sum x_u x_v > 3.5 sqrt(sum x_u^2 x_v^2)``.

    Smoothing would make even a column of noise predict the vectors of nearby heads.
    """
    agreement, variance = ((y * neighbours.product(links, y)).sum(0) / 2 for y in (x, x**2))
    return np.abs(agreement) > _SIGNIFICANT * np.sqrt(variance)


def _ridge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if len(x) < 3 or not x.any():
        return np.zeros((x.shape[1], y.shape[1]), np.float32)
    weights = RidgeCV(_PENALTIES).fit(x.astype(float), y).coef_
    return weights.reshape(y.shape[1], -1).T.astype(np.float32)
