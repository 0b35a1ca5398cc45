"""Scores adapters that are already trained."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from robustopt._torch.borrowing import seeded
from robustopt.adapter import AdversarialAdapter
from robustopt.experiments.measures import Measure, accuracy, query_loss
from robustopt.experiments.report import Report
from robustopt.tasks import AnyTasks, Tasks, as_batch, main_tensor

_TASKS_AT_ONCE = 50


def evaluate(
    adapters: Mapping[str, AdversarialAdapter],
    tasks: AnyTasks,
    measures: Mapping[str, Measure] | None = None,
    *,
    seed: int = 0,
) -> Report:
    """Score wrapped learners on the same tasks. Their weights and buffers are left alone.

    Args:
        adapters: The rows, by name. The first is the baseline of the paired gains.
        tasks: The test tasks, as a batch or a list.
        measures: What to report besides accuracy, or besides the loss where that is not known,
            such as `robustness_measures`. One that applies to no task is left out.
        seed: Decides the random starts of attacks.
    """
    for name, adapter in adapters.items():
        if not isinstance(adapter, AdversarialAdapter):
            raise TypeError(
                f"{name!r} is a {type(adapter).__name__}. Wrap it first, as in "
                "AdversarialAdapter(learner, loss, steps=1, adversary=None)."
            )
    report, tasks = Report(), as_batch(tasks)
    chosen = {**headline(next(iter(adapters.values())), tasks), **(measures or {})}
    for name, adapter in adapters.items():
        scores = {key: score(adapter, tasks, each, seed)[None] for key, each in chosen.items()}
        report.scores[name] = {key: s for key, s in scores.items() if not np.isnan(s).all()}
    return report


def headline(adapter: AdversarialAdapter, tasks: Tasks) -> dict[str, Measure]:
    """Return accuracy, or the loss if the targets are real numbers or no accuracy is known."""
    y = next(iter(tasks)).query_y
    is_labelled = y is not None and not main_tensor(y).is_floating_point()
    if is_labelled and not np.isnan(score(adapter, tasks[:1], accuracy, 0)).all():
        return {"accuracy": accuracy}
    return {"loss": query_loss}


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
