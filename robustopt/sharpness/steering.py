"""Sets the radius and the share of sharpness-aware updates from the measured overfitting."""

import math
from dataclasses import dataclass, field

_WINDOW = 10
"""The gap is estimated from this many observations."""

_NOISE = 0.25
"""The standard deviation assumed for the gap, which counts as one observation."""

_HARMLESS, _SEVERE = 0.1, 0.35
"""Gaps at which sharpness-aware updates begin, and reach their full strength."""

_TURN = 0.3
"""At full strength, one minus the cosine between the gradients of the two passes."""

_SMALLEST, _FIRST, _USUAL, _LARGEST = 1e-4, 0.015, 0.03, 0.5
"""Radii, as shares of each parameter's norm."""


@dataclass
class Steering:
    """The steering of one training run.

    The gap is the share by which the training loss lies below the validation loss. Only the part
    of it that exceeds two standard errors counts, so noise alone costs no second pass.

    Attributes:
        losses: The latest pairs of training loss and validation loss.
        strength: From 0, where the run does not overfit, to 1.
        radius: The shift, as a share of each parameter's norm.
    """

    losses: list[tuple[float, float]] = field(default_factory=list)
    strength: float = 0.0
    radius: float = _FIRST

    @property
    def probability(self) -> float:
        """The share of updates that are sharpness-aware."""
        return min(1.0, 3 * self.strength)

    @property
    def usual_radius(self) -> float:
        """The radius where the two passes' gradients cannot be compared."""
        return _USUAL * self.strength

    def observe(self, training: float, validation: float) -> None:
        if not math.isfinite(training + validation):
            return
        self.losses = [*self.losses, (training, validation)][-_WINDOW:]
        count = len(self.losses)
        scale = max(sum(map(abs, each)) for each in zip(*self.losses, strict=True)) / count or 1.0
        gaps = [(unseen - seen) / scale for seen, unseen in self.losses]
        mean = sum(gaps) / count
        error = math.hypot(_NOISE, *(gap - mean for gap in gaps)) / count
        self.strength = min(1.0, max(0.0, (mean - 2 * error - _HARMLESS) / (_SEVERE - _HARMLESS)))

    def adjust(self, cosine: float) -> None:
        """Move the radius towards the one that turns the gradient as far as is wanted."""
        if math.isfinite(cosine):
            wanted = _TURN * self.strength
            shortfall = max(-1.0, 1 - (1 - cosine) / wanted) if wanted else -1.0
            self.radius = min(_LARGEST, max(_SMALLEST, self.radius * math.exp(0.1 * shortfall)))

    def state(self) -> list[float]:
        """Return numbers whose count never changes, as distributed checkpoints need."""
        flat = [loss for pair in self.losses for loss in pair]
        return [self.strength, self.radius, *flat, *[math.inf] * (2 * _WINDOW - len(flat))]

    @classmethod
    def from_state(cls, state: list[float]) -> "Steering":
        strength, radius, *flat = filter(math.isfinite, state)
        return cls(list(zip(flat[::2], flat[1::2], strict=True)), strength, radius)
