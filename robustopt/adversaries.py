"""Adversaries: rules that shift samples so as to raise their loss."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar, Protocol, runtime_checkable

import torch
from pydantic import (
    Field,
    InstanceOf,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from torch import Tensor
from torch.linalg import vector_norm

from robustopt.extension.settings import Settings

_ENOUGH = 256
"""This many samples tell the mean gap, and keep its cost linear."""


@runtime_checkable
class Adversary(Protocol):
    """Any callable that returns a shift for the samples ``x``, ``[*tasks, samples, features]``.

    ``gradient(x)`` gives the gradient of each sample's own loss. An adversary that only adds up
    such gradients and measures ℓ2 lengths may set ``stays_in_span = True``; it then works in the
    span learner's few coordinates instead of the full width.
    """

    def __call__(self, gradient: Callable[[Tensor], Tensor], x: Tensor) -> Tensor: ...


class GradientStep(Settings):
    """Move each sample one step of set length up its own loss: ``d = length * g / |g|``.

    The length is ``min(radius * |x|, spacing * gap)``, where ``gap`` is the mean distance from a
    support sample to its nearest neighbour. So it has no unit, and where samples lie close
    together, as in a regression or around a large offset, none is carried over to another.
    For class labels, ``g`` is taken as if no logit were more than 12 below the largest, since a
    more confident sample's gradient rounds to zero.

    Attributes:
        radius: The step, as a share of the sample's own ℓ2 norm.
        spacing: The longest step, as a share of the gap.
    """

    stays_in_span: ClassVar[bool] = True

    radius: NonNegativeFloat = 0.1
    spacing: PositiveFloat = 0.125

    def __call__(
        self, gradient: Callable[[Tensor], Tensor], x: Tensor, gap: Tensor | None = None
    ) -> Tensor:
        grad, length = gradient(x), self.radius * _length(x)
        length = length if gap is None else length.minimum(self.spacing * gap.to(x.dtype))
        return grad / _nonzero(_length(grad)) * length


class Wasserstein(Settings):
    """Move each sample uphill on ``loss(x + d) - penalty * |d / scale|^2`` (Eq. 11).

    Attributes:
        penalty: Price of transport, gamma. It has no effect until the second step.
        step_size: Ascent rate, beta, in units of ``scale``. It must be below ``1 / penalty``.
        steps: Number of ascent steps, K.
        scale: The unit of distance. By default it is the length of the task's longest sample, and
            no shift exceeds ``limit`` units. A number gives the unbounded ascent of the paper,
            and ``1.0`` its equation to the letter.
        limit: The longest shift under the default scale.
    """

    stays_in_span: ClassVar[bool] = True

    penalty: NonNegativeFloat = 0.76
    step_size: PositiveFloat = 0.1
    steps: PositiveInt = 3
    scale: PositiveFloat | None = None
    limit: PositiveFloat = 0.25

    @model_validator(mode="after")
    def _converges(self) -> "Wasserstein":
        if self.step_size * self.penalty >= 1:
            raise ValueError(
                f"the ascent diverges: lower step_size below 1 / penalty = {1 / self.penalty:.3g}"
            )
        return self

    def __call__(self, gradient: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        unit = _length(x).amax(-2, keepdim=True) if self.scale is None else x.new_tensor(self.scale)
        rate = self.step_size * unit * unit
        decay = 1 - 2 * self.step_size * self.penalty
        shift = rate * gradient(x)
        for _ in range(self.steps - 1):
            shift = torch.addcmul(decay * shift, rate, gradient(x + shift))
        return _shorten(shift, self.limit * unit) if self.scale is None else shift


class NormBall(Settings):
    """Maximise each sample's loss within ``|d| <= radius * scale`` (Eq. 7), by projected ascent.

    Attributes:
        radius: Size of the ball, rho.
        norm: 2 or ``math.inf``.
        steps: Number of ascent steps.
        step_size: Length of a step, as a share of the radius. The default, ``2.5 / steps``, can
            cross the ball.
        scale: The unit of distance. By default it is each sample's own norm; ``1.0`` makes the
            radius absolute.
        bounds: The lowest and highest value that a shifted feature may take. Each is a number, or
            a tensor that broadcasts to one sample, such as ``[channels, 1, 1]``.
        random_start: Start at a random point of the ball instead of its centre.
    """

    radius: NonNegativeFloat = 0.05
    norm: Annotated[float, Field(allow_inf_nan=True)] = 2
    steps: PositiveInt = 3
    step_size: PositiveFloat | None = None
    scale: PositiveFloat | None = None
    bounds: tuple[InstanceOf[Tensor] | float, InstanceOf[Tensor] | float] | None = None
    random_start: bool = False

    @model_validator(mode="after")
    def _knows_norm(self) -> "NormBall":
        if self.norm not in (2, math.inf):
            raise ValueError(f"norm must be 2 or inf, not {self.norm}")
        return self

    @property
    def stays_in_span(self) -> bool:
        return self.norm == 2 and self.bounds is None and not self.random_start

    def __call__(self, gradient: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        unit = _length(x, self.norm) if self.scale is None else x.new_tensor(self.scale)
        radius = self.radius * unit
        stride = radius * (self.step_size or 2.5 / self.steps)
        shift = torch.zeros_like(x)
        if self.random_start:
            shift = self._project(radius * (2 * torch.rand_like(x) - 1), radius, x)
        for _ in range(self.steps):
            grad = gradient(x + shift)
            direction = grad / _nonzero(_length(grad)) if self.norm == 2 else grad.sign()
            shift = self._project(torch.addcmul(shift, stride, direction), radius, x)
        return shift

    def flattened(self, sample: Sequence[int]) -> "NormBall":
        """Return this attack for samples of a shape, once they are flattened."""
        if not any(isinstance(bound, Tensor) for bound in self.bounds or ()):
            return self
        flat = (torch.as_tensor(b).expand(1, *sample).flatten() for b in self.bounds or ())
        return self.model_copy(update={"bounds": tuple(flat)})

    def _project(self, shift: Tensor, radius: Tensor, x: Tensor) -> Tensor:
        shift = _shorten(shift, radius) if self.norm == 2 else shift.clamp(-radius, radius)
        if self.bounds is None:
            return shift
        low, high = (b.to(x) if isinstance(b, Tensor) else b for b in self.bounds)
        # A feature that already lies outside the bounds may stay where it is.
        return shift.clamp((low - x).clamp(max=0), (high - x).clamp(min=0))


def gap(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean distance to the nearest other real sample, ``[*tasks, 1, 1]``."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    real = torch.ones_like(x[..., :1], dtype=torch.bool) if mask is None else mask[..., None]
    others = real.mT & ~torch.eye(
        min(x.shape[-2], _ENOUGH), x.shape[-2], dtype=torch.bool, device=x.device
    )
    if x.shape[-2] > 25:  # Torch then uses products, which lose digits around a large offset.
        x = x - (x * real).sum(-2, True) / real.sum(-2, True)
    some, counted = x, real
    if x.shape[-2] > _ENOUGH:
        rows = real.argsort(dim=-2, descending=True, stable=True)[..., :_ENOUGH, :]
        some, counted = x.take_along_dim(rows, -2), real.take_along_dim(rows, -2)
        others = real.mT & (rows != torch.arange(x.shape[-2], device=x.device))
    distances = torch.cdist(some, x).where(others, math.inf)
    return distances.amin(-1, True).where(counted, 0).sum(-2, True) / counted.sum(-2, True)


def uphill(gradients: Sequence[Tensor], task_axes: int = 0) -> list[Tensor]:
    """Return ``g / |g|``, the way to the worst weights nearby (Eq. 2), for each task.

    The length is that of all the gradients together. A zero or overflowed one has no direction.
    """
    flat = [each.reshape(*each.shape[:task_axes], -1) for each in gradients]
    lengths = [
        vector_norm(g, dim=-1, dtype=torch.promote_types(g.dtype, torch.float32)) for g in flat
    ]
    length = vector_norm(torch.stack([n.to(flat[0].device) for n in lengths], -1), 2, -1, True)
    return [
        (each / length.to(each.device)).nan_to_num(0, 0, 0).to(each.dtype).view_as(gradient)
        for each, gradient in zip(flat, gradients, strict=True)
    ]


def _length(x: Tensor, norm: float = 2) -> Tensor:
    return vector_norm(x, norm, dim=-1, keepdim=True)


def _nonzero(length: Tensor) -> Tensor:
    return length.clamp_min(torch.finfo(length.dtype).tiny)


def _shorten(shift: Tensor, radius: Tensor) -> Tensor:
    return shift * (radius / _nonzero(_length(shift))).clamp_max(1)
