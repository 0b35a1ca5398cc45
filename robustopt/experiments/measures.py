"""Measures: functions that score an adapter on each task of a batch."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt.adapter import AdversarialAdapter
from robustopt.experiments.grading import grades
from robustopt.tasks import AnyTasks, Tasks, as_batch, is_graph

Measure = Callable[[AdversarialAdapter, Tasks], Tensor]
"""Returns a score for each task, or NaN where it does not apply. It must not keep the tasks."""


def takes_indices(measure: Measure) -> bool:
    """A measure that sets ``takes_indices = True`` gets the sampler's indices as its inputs."""
    return getattr(measure, "takes_indices", False)


def on_any_tasks(measure: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a measure of batches take lists too. It gets tasks of unequal shapes one at a time."""

    @wraps(measure)
    def measured(*arguments: Any, **named: Any) -> Tensor:
        arguments = signature(measure).bind(*arguments, **named).args
        others, tasks = arguments[:-1], as_batch(arguments[-1])
        if not tasks.is_ragged or is_graph(next(iter(tasks)).query_x) or len(tasks) == 1:
            return measure(*others, tasks)
        return torch.cat([measure(*others, as_batch([task])) for task in tasks])

    return measured


@on_any_tasks
def accuracy(adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
    """Return each task's query accuracy in percent, or NaN if the outputs are no class scores.

    With one logit, a label for each token or a shift between outputs and labels, the adapter's loss
    shows which answer it wants.
    """
    return grades(adapter.predict(tasks), tasks, adapter.loss).percent()


def query_loss(adapter: AdversarialAdapter, tasks: AnyTasks) -> Tensor:
    """Return each task's query loss."""
    with torch.no_grad():
        return adapter.meta_loss(tasks, loss=adapter.loss, reduction="none")


@on_any_tasks
def class_mean_accuracy(tasks: Tasks) -> Tensor:
    """Return the accuracy of the nearest support mean by cosine, or NaN where there is none."""
    x, y, queries = tasks.support_x, tasks.support_y, tasks.query_x
    is_plain = all(isinstance(part, Tensor) for part in (x, y, queries))
    if not (
        is_plain and x.is_floating_point() and y.ndim == 2 and x.shape[2:] == queries.shape[2:]
    ):
        return torch.full((len(tasks),), torch.nan)
    y = y.long()
    members = y[:, None] == torch.arange(int(y.max()) + 1, device=y.device)[:, None]
    if tasks.support_mask is not None:
        members &= tasks.support_mask[:, None]
    x, queries = (F.normalize(each.reshape(*each.shape[:2], -1), dim=-1) for each in (x, queries))
    cosines = queries @ F.normalize(members.to(x.dtype) @ x, dim=-1).mT
    return grades(cosines.masked_fill(~members.any(-1)[:, None], -2), tasks).percent()
