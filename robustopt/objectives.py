"""The user's mean-reduced loss, bound to the targets of one task or of a batch of tasks."""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Loss = Callable[[Tensor, Tensor], Tensor]
"""``loss(outputs, targets)``: the mean over one task's samples."""


class Objective:
    """The loss of one task, as a function of the model's outputs."""

    def __init__(self, loss: Loss, y: Tensor) -> None:
        self.loss = loss
        self.y = y

    def __call__(self, outputs: Tensor) -> Tensor:
        """Return the mean over samples, summed over tasks."""
        return _scalar(self.loss(outputs, self.y))

    def total(self, outputs: Tensor) -> Tensor:
        """Return the sum over samples, whose gradient does not depend on their number."""
        return self(outputs) * len(self.y)


class BatchObjective(Objective):
    """Any loss on a batch of tasks. Subclasses know the gradient of theirs in closed form."""

    def __init__(self, loss: Loss, y: Tensor, mask: Tensor | None) -> None:
        super().__init__(loss, y)
        self.mask = mask
        self.counts: Tensor | int = y.shape[1] if mask is None else mask.sum(1)

    def each(self, outputs: Tensor) -> Tensor:
        """Return the loss of every task."""
        if self.mask is None:
            return torch.vmap(lambda *task: _scalar(self.loss(*task)))(outputs, self.y)
        # Only the loss itself knows how it weighs samples, so it must never see the padding.
        tasks = zip(outputs, self.y, self.mask, strict=True)
        return torch.stack([_scalar(self.loss(out[real], y[real])) for out, y, real in tasks])

    def __call__(self, outputs: Tensor) -> Tensor:
        return self.each(outputs).sum()

    def total(self, outputs: Tensor) -> Tensor:
        return (self.each(outputs) * self.counts).sum()

    def gradient(self, outputs: Tensor, *, total: bool = False) -> Tensor:
        """Differentiate the objective, or its `total`, with respect to the outputs."""
        tracked = outputs.requires_grad
        with torch.enable_grad():
            outputs = outputs if tracked else outputs.detach().requires_grad_()
            value = self.total(outputs) if total else self(outputs)
            return torch.autograd.grad(value, outputs, create_graph=tracked)[0]


class _KnownObjective(BatchObjective):
    """A mean of per-sample losses whose gradient is ``factor * (link(outputs) - target)``."""

    def __init__(self, loss: Loss, y: Tensor, mask: Tensor | None) -> None:
        super().__init__(loss, y, mask)
        if mask is not None:
            self.y = y.where(mask.reshape(*mask.shape, *[1] * (y.ndim - 2)), 0)
        self._terms: dict[bool, tuple[Tensor, Tensor]] = {}

    def _fits(self, outputs: Tensor) -> bool:
        raise NotImplementedError

    def _losses(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def _link(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def _target(self, outputs: Tensor) -> tuple[float, Tensor]:
        raise NotImplementedError

    @cached_property
    def _real(self) -> Tensor:
        return torch.ones_like(self.y[..., 0], dtype=torch.bool) if self.mask is None else self.mask

    def each(self, outputs: Tensor) -> Tensor:
        if not self._fits(outputs):
            return super().each(outputs)
        return (self._losses(outputs) * self._real).sum(1) / self._real.sum(1)

    def gradient(self, outputs: Tensor, *, total: bool = False) -> Tensor:
        if total not in self._terms:
            if not self._fits(outputs):
                return super().gradient(outputs, total=total)
            factor, target = self._target(outputs)
            real = self._real.to(outputs.dtype)
            share = factor / real.sum(1) * (self.counts if total else 1)
            weights = (real * share[:, None])[..., None]
            self._terms[total] = -weights * target, weights
        offset, weights = self._terms[total]
        return torch.addcmul(offset, self._link(outputs), weights)


class _CrossEntropy(_KnownObjective):
    IGNORED = -100

    @cached_property
    def _real(self) -> Tensor:
        counted = self.y != self.IGNORED
        return counted if self.mask is None else counted & self.mask

    def _fits(self, outputs: Tensor) -> bool:
        return outputs.ndim == 3 and outputs.shape[:2] == self.y.shape

    def _losses(self, outputs: Tensor) -> Tensor:
        return F.cross_entropy(outputs.mT, self.y, reduction="none")

    def _link(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def _target(self, outputs: Tensor) -> tuple[float, Tensor]:
        return 1.0, torch.zeros_like(outputs).scatter_(-1, (self.y * self._real)[..., None], 1)


class _SquaredError(_KnownObjective):
    def _fits(self, outputs: Tensor) -> bool:
        return outputs.shape == self.y.shape

    def _losses(self, outputs: Tensor) -> Tensor:
        return F.mse_loss(outputs, self.y, reduction="none").mean(-1)

    def _link(self, outputs: Tensor) -> Tensor:
        return outputs

    def _target(self, outputs: Tensor) -> tuple[float, Tensor]:
        return 2 / outputs.shape[-1], self.y


def bind(loss: Loss, y: Tensor, mask: Tensor | None) -> BatchObjective:
    """Bind a loss to the targets ``[tasks, samples, ...]`` of a batch."""
    if y.ndim == 2 and y.dtype == torch.long and _is_cross_entropy(loss):
        return _CrossEntropy(loss, y, mask)
    if y.ndim == 3 and (loss is F.mse_loss or (type(loss) is nn.MSELoss and _is_mean(loss))):
        return _SquaredError(loss, y, mask)
    return BatchObjective(loss, y, mask)


def _is_cross_entropy(loss: Loss) -> bool:
    if type(loss) is not nn.CrossEntropyLoss:
        return loss is F.cross_entropy
    plain = loss.weight is None and not loss.label_smoothing
    return plain and loss.ignore_index == _CrossEntropy.IGNORED and _is_mean(loss)


def _is_mean(loss: nn.CrossEntropyLoss | nn.MSELoss) -> bool:
    return loss.reduction == "mean"


def _scalar(value: Tensor) -> Tensor:
    if value.numel() != 1:
        raise ValueError(
            f"The loss returned shape {list(value.shape)}. Pass a loss that returns the mean over "
            "the samples, such as F.cross_entropy."
        )
    return value if value.ndim == 0 else value.reshape(())
