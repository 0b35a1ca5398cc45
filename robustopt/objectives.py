"""The user's mean-reduced loss, bound to the targets of one task or of a batch of tasks."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustopt._torch.trees import tensors, tree_map_only
from robustopt.tasks import Inputs, Scored, unbound

Loss = Callable[[Any, Any], Tensor]
"""``loss(outputs, targets)``: the mean over one task's samples."""


class ModelLoss(nn.Module):
    """A loss that needs the model itself: a penalty on weights, a residual, a policy's objective.

    Args:
        function: ``function(model, x, y)`` returns the mean loss of one task. The model has that
            task's adapted weights. To take gradients by the inputs, mark them inside the function
            with ``requires_grad_()``, and call ``torch.autograd.grad(..., create_graph=True)``.
    """

    def __init__(self, function: Callable[[Any, Any, Any], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, model: Any, x: Inputs, y: Any) -> Tensor:
        return self.function(model, x, y)


def posed(loss: Loss, x: Inputs, y: Any) -> tuple[Inputs, Loss]:
    """Return inputs, and a loss of the outputs that a model gives for them, for any loss."""
    return (Scored(x, y, loss.function), _itself) if isinstance(loss, ModelLoss) else (x, loss)


def _itself(value: Tensor, y: Any) -> Tensor:
    return value


class Objective:
    """The loss of one task, as a function of the model's outputs."""

    mask: Tensor | None = None
    floor: Any = None

    def __init__(self, loss: Loss, y: Any) -> None:
        self.loss = loss
        self.y = y

    def __call__(self, outputs: Tensor) -> Tensor:
        """Return the mean over samples, summed over tasks."""
        return self.each(outputs)

    def each(self, outputs: Tensor) -> Tensor:
        """Return the loss of every task."""
        return scalar(self.loss(outputs, self.y))

    def total(self, outputs: Tensor) -> Tensor:
        """Return the sum over samples, whose gradient does not depend on their number."""
        return self(self._raised(outputs)) * next((len(y) for y in tensors(self.y) if y.ndim), 1)

    def unsaturated(self) -> "Objective":
        """Return this objective with a `total` whose gradient survives confident logits."""
        twin = copy.copy(self)
        twin.floor = 12.0 if isinstance(self.y, Tensor) and self.y.dtype == torch.long else None
        return twin

    def _raised(self, outputs: Any) -> Any:
        """Lift the logits far below the largest. Gradients pass as if they had not moved."""

        def lift(logits: Tensor) -> Tensor:
            if logits.shape[:-1] != self.y.shape or not logits.is_floating_point():
                return logits
            still = logits.detach() if logits.requires_grad else logits
            lifted = still.maximum(still.amax(-1, True) - self.floor)
            return lifted + (logits - still).nan_to_num() if logits.requires_grad else lifted

        if self.floor is None:
            return outputs
        return (
            lift(outputs) if isinstance(outputs, Tensor) else tree_map_only(Tensor, lift, outputs)
        )


class BatchObjective(Objective):
    """Any loss on a batch of tasks. Subclasses know the gradient of theirs in closed form."""

    def __init__(self, loss: Loss, y: Tensor, mask: Tensor | None) -> None:
        super().__init__(loss, y)
        self.mask = mask
        self.counts: Tensor | int = tensors(y)[0].shape[1] if mask is None else mask.sum(1)

    def each(self, outputs: Tensor) -> Tensor:
        # Only the loss itself knows how it weighs samples, so it must never see the padding.
        tasks = unbound((outputs, self.y), self.mask)
        return torch.stack([scalar(self.loss(*task)) for task in tasks])

    def __call__(self, outputs: Tensor) -> Tensor:
        return self.each(outputs).sum()

    def total(self, outputs: Tensor) -> Tensor:
        return (self.each(self._raised(outputs)) * self.counts).sum()

    def gradient(self, outputs: Tensor, scale: float = 1.0, total: bool = False) -> Tensor:
        """Differentiate a multiple of the objective, or of its `total`, at the outputs."""
        tracked = outputs.requires_grad and torch.is_grad_enabled()
        with torch.enable_grad():
            outputs = outputs if tracked else outputs.detach().requires_grad_()
            value = self.total(outputs) if total else self(outputs)
            return torch.autograd.grad(scale * value, outputs, create_graph=tracked)[0]


class _Known(BatchObjective):
    """A mean of per-sample losses whose gradient is ``factor * (link(outputs) - target)``."""

    def __init__(self, loss: Loss, y: Tensor, mask: Tensor | None) -> None:
        super().__init__(loss, y, mask)
        if mask is not None:
            self.y = y.where(mask.reshape(*mask.shape, *[1] * (y.ndim - 2)), 0)
        self._terms: dict[tuple[float, bool], tuple[Tensor, Tensor]] = {}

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
        return (self._losses(outputs) * self._real).sum(1) / self._real.sum(1)

    def gradient(self, outputs: Tensor, scale: float = 1.0, total: bool = False) -> Tensor:
        if (scale, total) not in self._terms:
            factor, target = self._target(outputs)
            real = self._real.to(outputs.dtype)
            share = scale * factor / real.sum(1).clamp_min(1) * (self.counts if total else 1)
            weights = (real * share[:, None])[..., None]
            self._terms[scale, total] = -weights * target, weights
        offset, weights = self._terms[scale, total]
        return torch.addcmul(
            offset, self._link(self._raised(outputs) if total else outputs), weights
        )


class CrossEntropy(_Known):
    """``F.cross_entropy`` on outputs ``[tasks, samples, classes]``."""

    IGNORED = -100

    @cached_property
    def _real(self) -> Tensor:
        counted = self.y != self.IGNORED
        return counted if self.mask is None else counted & self.mask

    def _losses(self, outputs: Tensor) -> Tensor:
        return F.cross_entropy(outputs.mT, self.y, reduction="none")

    def _link(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def _target(self, outputs: Tensor) -> tuple[float, Tensor]:
        return 1.0, torch.zeros_like(outputs).scatter_(-1, (self.y * self._real)[..., None], 1)


class SquaredError(_Known):
    """``F.mse_loss`` on outputs and targets ``[tasks, samples, width]``."""

    def _losses(self, outputs: Tensor) -> Tensor:
        return F.mse_loss(outputs, self.y, reduction="none").mean(-1)

    def _link(self, outputs: Tensor) -> Tensor:
        return outputs

    def _target(self, outputs: Tensor) -> tuple[float, Tensor]:
        return 2 / outputs.shape[-1], self.y


def scalar(value: Tensor) -> Tensor:
    if value.ndim and value.numel() != 1:
        raise ValueError(
            f"The loss returned shape {list(value.shape)}. Pass a loss that returns the mean over "
            "the samples, such as F.cross_entropy."
        )
    return value if value.ndim == 0 else value.reshape(())


def batch_objective(loss: Loss, y: Tensor, mask: Tensor | None) -> BatchObjective:
    """Return the objective of a batch whose loss has not been traced."""
    is_known = loss is F.cross_entropy and y.dtype == torch.long and y.ndim == 2
    return (CrossEntropy if is_known else BatchObjective)(loss, y, mask)
