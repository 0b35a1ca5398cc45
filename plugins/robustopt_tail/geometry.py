"""Lengths and directions of rows."""

import numpy as np


def lengths(x: np.ndarray) -> np.ndarray:
    """Return each row's length as a column, in float64, whose squares do not overflow."""
    return np.sqrt(np.einsum("ij,ij->i", x, x, dtype=float))[:, None]


def unit(x: np.ndarray) -> np.ndarray:
    """Return each row's direction in float32. Zero stays zero."""
    found = lengths(x)
    return (x / np.where(found > 0, found, 1)).astype(np.float32)
