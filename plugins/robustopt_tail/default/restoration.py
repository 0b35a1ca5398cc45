"""Undoes the side effect of smoothing."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_PENALTY, _IDENTITY = 0.3, 0.55


def restoration(smooth: np.ndarray, sharp: np.ndarray) -> Tensor:
    """Return the linear map that takes the heads' smoothed directions back to their own.

    Smoothing damps the directions that tell close classes apart, and a classifier that is fitted
    on heads relies on them. This is ridge regression towards a multiple of the identity.
    """
    x, y = (F.normalize(torch.from_numpy(rows).double()) for rows in (smooth, sharp))
    count, width = x.shape
    ridge = max(_PENALTY * count / width, 1) * torch.eye(width)
    return torch.linalg.solve(x.T @ x + ridge, x.T @ y + _IDENTITY * ridge).float().contiguous()
