"""The usual weighting of features, for the baselines and the papers' backbones."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from robustopt_graph.reduction import ratio, sampled
from robustopt_io import Matrix


def classical(x: Matrix, width: int) -> Callable[[Tensor], Tensor]:
    """Return TF-IDF at unit length if ``x`` is sparse, or else standardising, and then an SVD.

    Stored runs hold weights for these very columns, so they must not change.
    """
    sample = sampled(x)
    if isinstance(x, np.ndarray):
        scale = ratio(1, sample.std(0, dtype=np.float64)).astype(np.float32)
        centre = torch.tensor(sample.mean(0, dtype=np.float64)).float()
        basis = _directions((sample - centre.numpy()) * scale, scale, width)
        return lambda x: (x - centre) @ basis
    used = np.bincount(x.indices, minlength=x.shape[1])
    typical = np.bincount(x.indices, abs(x.data), x.shape[1]) / used.clip(1)
    scale = ratio(1 + np.log((1 + x.shape[0]) / (1 + used)), typical).astype(np.float32)
    basis = _directions(normalize(sp.csr_array(sample * scale)), scale, width)
    squares = torch.tensor(scale).square()[:, None]
    return lambda x: x @ basis * ((x * x) @ squares).clamp_min(1e-20).rsqrt()


def _directions(weighted: Matrix, scale: np.ndarray, width: int) -> Tensor:
    found = randomized_svd(weighted, min(width, *weighted.shape), n_iter=3, random_state=0)[2]
    return torch.tensor(found.T * scale[:, None])
