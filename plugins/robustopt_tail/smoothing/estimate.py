"""What a node's surroundings say of its vector, and how far they can be trusted."""

import numpy as np
from sklearn.linear_model import Ridge

from robustopt_tail import neighbours
from robustopt_tail.geometry import unit
from robustopt_tail.problem import Problem

_HEAD_SHARE, _TAIL_SHARE, _SWEEPS = 0.4, 0.02, 8
_PENALTY, _IDENTITY = 0.3, 0.55


def slope(standard: Problem) -> float:
    """Return ``sum u.m / sum m.m``, for centred directions ``u`` and their neighbours' mean ``m``.

    It is near 1 where links predict the vectors, and near 0 where they say nothing of them.
    """
    known = standard.known
    own = unit(standard.x) * known[:, None]
    mean = neighbours.product(neighbours.averaging(standard.links), own)[known]
    return float((own[known] * mean).sum() / (np.square(mean).sum() or 1))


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
