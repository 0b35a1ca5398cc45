"""What all the given vectors have in common, and a repaired one must have too."""

from dataclasses import dataclass

import numpy as np

_TOLERANCE = 0.01
"""Wide enough for vectors that were rounded to bfloat16 or to three decimals."""


@dataclass(frozen=True)
class Promises:
    """Properties of every vector that is not zero.

    Attributes:
        non_negative: No value is below zero.
        order: 2 if all have one length, 1 if all have one sum of absolute values, or else 0.
        norm: That length or sum.
    """

    non_negative: bool = False
    order: int = 0
    norm: float = 0.0

    @classmethod
    def of(cls, x: np.ndarray) -> "Promises":
        x = x[x.any(1)]
        if len(x) < 2:
            return cls()
        non_negative, found = bool((x >= 0).all()), []
        for order in (2, 1) if non_negative else (2,):
            norms = np.linalg.norm(x.astype(float), order, axis=1)
            middle = float(np.median(norms))
            found.append((np.abs(norms / middle - 1).max(), order, middle))
        spread, order, middle = min(found, key=lambda entry: entry[0])
        return cls(non_negative, order, middle) if spread <= _TOLERANCE else cls(non_negative)

    def kept(self, new: np.ndarray, old: np.ndarray) -> np.ndarray:
        """Return the new vectors, clipped and scaled. Where nothing is left of one, the old one."""
        found = (new.clip(0) if self.non_negative else new).astype(float)
        found = np.where(found.any(1, keepdims=True), found, old)
        if self.order:
            norms = np.linalg.norm(found, self.order, axis=1, keepdims=True)
            found *= self.norm / np.where(norms > 0, norms, 1)
        return found.astype(np.float32)
