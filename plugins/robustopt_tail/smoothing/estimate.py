"""What a node's surroundings say of its vector, and how far they can be trusted."""

import numpy as np
import scipy.sparse as sp
from sklearn.linear_model import Ridge

from robustopt_tail import neighbours
from robustopt_tail.geometry import lengths, unit
from robustopt_tail.problem import Problem

_HEAD_SHARE, _TAIL_SHARE, _SWEEPS = 0.4, 0.02, 8
_PENALTY, _IDENTITY = 0.3, 0.55
_NEARBY = 4


def slopes(standard: Problem) -> tuple[float, np.ndarray]:
    """Return ``sum u.m / sum m.m``, for centred directions ``u`` and their neighbours' mean ``m``.

    It is near 1 where links predict the vectors, and near 0 where they say nothing of them. The
    first result sums over the graph. The second has a row for each node, and sums near it.
    """
    known, average = standard.known[:, None], neighbours.averaging(standard.links)
    own = unit(standard.x)
    own = (own - own[standard.known].mean(0)) * known
    mean = neighbours.product(average, own) * known
    above, below = (own * mean).sum(1), np.square(mean).sum(1)
    slope = float(above.sum() / (below.sum() or 1))
    return slope, _nearby_ratio(average, above, below, slope)


def head_lengths(standard: Problem) -> np.ndarray:
    """Return the mean length of the heads near each node, or 1 where there is none."""
    heads, average = standard.is_head, neighbours.averaging(standard.links)
    return _nearby_ratio(average, lengths(standard.x)[:, 0] * heads, heads, 1.0)


def _nearby_ratio(
    average: sp.csr_array, above: np.ndarray, below: np.ndarray, otherwise: float
) -> np.ndarray:
    """Divide the sums of two values over where walks of one to four steps from each node end."""
    terms = np.stack([above, below], 1)
    sums = np.zeros_like(terms)
    for _ in range(_NEARBY):
        sums = average @ (terms + sums)
    above, below = sums.T
    return np.divide(above, below, np.full_like(above, otherwise), where=below > 0)


def smoothed(standard: Problem) -> np.ndarray:
    """Iterate ``z = s x + (1 - s) W z``, in which a head keeps a larger share ``s`` than a tail."""
    share = np.where(standard.is_head, _HEAD_SHARE, _TAIL_SHARE).astype(np.float32)[:, None]
    spread, z = neighbours.spreading(standard.links), standard.x
    for _ in range(_SWEEPS):
        z = share * standard.x + (1 - share) * neighbours.product(spread, z)
    return z


def restored(z: np.ndarray, smooth: np.ndarray, sharp: np.ndarray) -> np.ndarray:
    """Put ``z`` through the linear map that takes the heads' smoothed directions to their own.

    Smoothing damps the directions that tell close classes apart, and a classifier that is fitted
    on heads relies on them. This is ridge regression towards a multiple of the identity.
    """
    count, width = smooth.shape
    if not count:
        return z
    x, y = unit(smooth), unit(sharp)
    ridge = Ridge(max(_PENALTY * count / width, 1), fit_intercept=False).fit(x, y - _IDENTITY * x)
    return _IDENTITY * z + ridge.predict(z).reshape(z.shape)
