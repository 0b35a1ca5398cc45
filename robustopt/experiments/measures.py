"""Measures: functions that score an adapter on each task of a batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt.adapter import AdversarialAdapter
from robustopt.objectives import BatchObjective
from robustopt.tasks import Tasks, main_tensor

Measure = Callable[[AdversarialAdapter, Tasks], Tensor]
"""Returns a score for each task, or NaN where it does not apply. It must not keep the tasks."""


def takes_indices(measure: Measure) -> bool:
    """A measure that sets ``takes_indices = True`` gets the sampler's indices as its inputs."""
    return getattr(measure, "takes_indices", False)


def accuracy(adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
    """Return each task's query accuracy, in percent."""
    return percent(is_right(adapter.predict(tasks), tasks), tasks)


def query_loss(adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
    """Return each task's query loss."""
    objective = BatchObjective(adapter.loss, tasks.query_y, tasks.query_mask)
    return objective.each(adapter.predict(tasks))


def class_mean_accuracy(tasks: Tasks) -> Tensor:
    """Return the accuracy of the nearest support mean by cosine, or NaN where there is none."""
    x, y, queries = tasks.support_x, tasks.support_y, tasks.query_x
    is_plain = all(isinstance(part, Tensor) for part in (x, y, queries))
    if not (
        is_plain and x.is_floating_point() and y.ndim == 2 and x.shape[2:] == queries.shape[2:]
    ):
        return torch.full((len(tasks),), torch.nan)
    members = y[:, None] == torch.arange(int(y.max()) + 1, device=y.device)[:, None]
    if tasks.support_mask is not None:
        members &= tasks.support_mask[:, None]
    x, queries = (F.normalize(each.reshape(*each.shape[:2], -1), dim=-1) for each in (x, queries))
    cosines = queries @ F.normalize(members.to(x.dtype) @ x, dim=-1).mT
    return percent(is_right(cosines.masked_fill(~members.any(-1)[:, None], -2), tasks), tasks)


def is_right(outputs: Any, tasks: Tasks) -> Tensor:
    """Tell for each query whether its highest score is that of its label."""
    return main_tensor(outputs).argmax(-1) == main_tensor(tasks.query_y)


def percent(correct: Tensor, tasks: Tasks) -> Tensor:
    """Return the share of each task's real queries that are correct. Negative labels are none."""
    real = main_tensor(tasks.query_y) >= 0
    if tasks.query_mask is not None:
        real &= tasks.query_mask.view(*tasks.query_mask.shape, *[1] * (real.ndim - 2))
    return 100 * (correct & real).flatten(1).sum(1) / real.flatten(1).sum(1)
