"""Measures: functions that score an adapter on each task of a batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from robustopt.adapter import AdversarialAdapter
from robustopt.objectives import BatchObjective
from robustopt.tasks import Tasks

Measure = Callable[[AdversarialAdapter, Tasks], Tensor]
"""Returns a score for each task, or NaN where it does not apply. It must not keep the tasks."""


def takes_indices(measure: Measure) -> bool:
    """A measure that sets ``takes_indices = True`` gets the sampler's indices as its inputs."""
    return getattr(measure, "takes_indices", False)


def accuracy(adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
    """Return each task's query accuracy, in percent."""
    return percent(adapter.predict(tasks).argmax(-1) == tasks.query_y, tasks)


def query_loss(adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
    """Return each task's query loss."""
    objective = BatchObjective(adapter.loss, tasks.query_y, tasks.query_mask)
    return objective.each(adapter.predict(tasks))


def percent(correct: Tensor, tasks: Tasks) -> Tensor:
    """Return the share of each task's real queries that are correct."""
    real = torch.ones_like(correct) if tasks.query_mask is None else tasks.query_mask
    return 100 * (correct & real).sum(1) / real.sum(1)
