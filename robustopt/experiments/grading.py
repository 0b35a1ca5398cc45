"""Works out from the user's loss which outputs are right, wherever their layout is not plain."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustopt._torch.trees import tree_map_only
from robustopt.engine.task_learner import inner_gradients, usable
from robustopt.objectives import BatchObjective, Loss, ModelLoss
from robustopt.tasks import Tasks, main_tensor


class Grades(NamedTuple):
    """Which answers, ``[tasks, queries, ...]``, are right, and which count at all."""

    right: Tensor
    counted: Tensor

    def __and__(self, other: "Grades") -> "Grades":
        return Grades(self.right & other.right, self.counted)

    def percent(self) -> Tensor:
        right, counted = (self.right & self.counted).flatten(1), self.counted.flatten(1)
        return 100 * right.sum(1) / counted.sum(1)


def has_class_scores(outputs: Any, y: Any) -> bool:
    """Tell whether each query has one class, and a score for each of several classes."""
    scores, y = main_tensor(outputs), main_tensor(y)
    is_label = y.ndim == 2 and not y.is_floating_point()
    return is_label and scores.shape[:-1] == y.shape and scores.shape[-1] > 1


def grades(outputs: Any, tasks: Tasks, loss: Loss | None = None) -> Grades:
    """Grade the outputs. Where their layout cannot be known, no answer counts."""
    scores, y, mask = main_tensor(outputs), main_tensor(tasks.query_y), tasks.query_mask
    found = None
    if has_class_scores(outputs, y):
        found = Grades(scores.argmax(-1) == y, y >= 0)
    elif loss is not None and not isinstance(loss, ModelLoss):
        with inner_gradients():
            objective = BatchObjective(loss, *usable((tasks.query_y, mask)))
            read = _binary if scores.numel() == y.numel() and _are_bits(y) else _classes
            found = read(objective, usable(outputs))
    if found is None:
        return Grades(*torch.zeros(2, len(tasks), 1, dtype=torch.bool, device=y.device))
    real = True if mask is None else mask.view(*mask.shape, *[1] * (found.right.ndim - 2))
    return Grades(found.right, found.counted & real)


def _are_bits(y: Tensor) -> bool:
    return bool(((y == 0) | (y == 1) | (y == -100) | y.isnan()).all())


def _wishes(objective: BatchObjective, outputs: Any, value: float) -> Tensor:
    """Return which way the loss would move each score, if all had this value."""
    scores = main_tensor(outputs)
    probe = torch.full_like(scores, value, requires_grad=True)
    loss = objective(tree_map_only(Tensor, lambda t: probe if t is scores else t, outputs))
    if not loss.requires_grad:
        return torch.zeros_like(scores)
    return -torch.autograd.grad(loss, probe, materialize_grads=True)[0].nan_to_num()


def _binary(objective: BatchObjective, outputs: Any) -> Grades | None:
    """Grade one score for each label: a logit, or a probability."""
    scores, wishes = main_tensor(outputs), _wishes(objective, outputs, 0.5)
    is_one = main_tensor(objective.y).reshape(scores.shape) == 1
    if ((wishes > 0) != is_one)[wishes != 0].any():
        return None
    is_logit = False
    # Only of a logit does a loss want more, beyond the range of a probability. Off the CPU, a loss
    # that refuses such a value would leave the device unusable, so it is asked only if need be.
    if scores.is_cpu or scores.min() < 0 or scores.max() > 1:
        with suppress(RuntimeError):
            beyond = (_wishes(objective, outputs, value) for value in (1.5, -0.5))
            is_logit = not any((each * wishes < 0).any() for each in beyond)
    return Grades((scores > (0 if is_logit else 0.5)) == is_one, wishes != 0)


def _classes(objective: BatchObjective, outputs: Any) -> Grades | None:
    """Grade scores that may be shifted against their labels, or have their classes first."""
    scores, y = main_tensor(outputs), main_tensor(objective.y)
    if y.is_floating_point() or scores.ndim not in (y.ndim, y.ndim + 1) or scores.ndim < 3:
        return None
    is_wanted = _wishes(objective, outputs, 0.0) > 0
    # Along the classes a loss wants just one score raised, and pushes down or ignores the others.
    axes = [a for a in {2, scores.ndim - 1} if scores.shape[a] > 1 and is_wanted.sum(a).max() == 1]
    axes = [a for a in axes if len(axes) == 1 or scores.select(a, 0).shape == y.shape]
    if len(axes) != 1:
        return None
    (axis,) = axes
    return Grades(scores.argmax(axis) == is_wanted.byte().argmax(axis), is_wanted.any(axis))
