"""Scores adapters that are already trained."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from robustopt._torch.borrowing import seeded
from robustopt.adapter import AdversarialAdapter
from robustopt.experiments.measures import Measure, accuracy, query_loss
from robustopt.experiments.report import Report
from robustopt.tasks import Tasks, main_tensor

_TASKS_AT_ONCE = 50


def evaluate(
    adapters: Mapping[str, AdversarialAdapter],
    tasks: Tasks,
    measures: Mapping[str, Measure] | None = None,
    *,
    seed: int = 0,
) -> Report:
    """Score wrapped learners on the same tasks. Their weights and buffers are left alone.

    Args:
        adapters: The rows, by name. The first is the baseline of the paired gains.
        tasks: The test tasks.
        measures: What to report besides accuracy, such as `robustness_measures`.
        seed: Decides the random starts of attacks.
    """
    report, chosen = Report(), {**headline(tasks), **(measures or {})}
    for name, adapter in adapters.items():
        report.scores[name] = {
            key: score(adapter, tasks, measure, seed)[None] for key, measure in chosen.items()
        }
    return report


def headline(tasks: Tasks) -> dict[str, Measure]:
    """Return accuracy, or the loss if the targets are real numbers."""
    return (
        {"loss": query_loss}
        if main_tensor(tasks.query_y).is_floating_point()
        else {"accuracy": accuracy}
    )


def score(
    adapter: AdversarialAdapter,
    tasks: Tasks,
    measure: Measure,
    seed: int,
    ready: Callable[[Tasks], Tasks] = lambda tasks: tasks,
) -> np.ndarray:
    """Measure each task with dropout off. Batch normalisation goes on using the task's batch."""
    layers = adapter.learner.modules() if isinstance(adapter.learner, torch.nn.Module) else []
    modes = {layer: layer.training for layer in layers if not hasattr(layer, "track_running_stats")}
    parts = (tasks[i : i + _TASKS_AT_ONCE] for i in range(0, len(tasks), _TASKS_AT_ONCE))
    try:
        for layer in modes:
            layer.training = False
        with seeded(seed):
            scores = [measure(adapter, ready(part)) for part in parts]
        return torch.cat(scores).cpu().double().numpy()
    finally:
        for layer, mode in modes.items():
            layer.training = mode
