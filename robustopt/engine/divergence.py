"""Finds out why a result is not finite."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from robustopt._torch.trees import tensors, tree_leaves
from robustopt.tasks import Task


def diagnose(tasks: Iterable[Sequence[Any]], parameters: Iterable[Tensor]) -> Exception:
    """Return the error for a non-finite result: bad data, a broken prior or divergence."""
    for index, task in enumerate(tasks):
        for name, value in zip(Task._fields, task, strict=True):
            if not _is_finite(tree_leaves(value)):
                return ValueError(f"{name} of task {index} holds NaN or infinite values.")
        if not all(len(tensors(y, x)[0]) for x, y in (task[:2], task[2:])):
            return ValueError(f"Task {index} has an empty support or query set; check its mask.")
    if not _is_finite(parameters):
        return FloatingPointError(
            "Meta-training diverged: the prior is no longer finite. Lower the outer learning rate."
        )
    return FloatingPointError(
        "Adaptation diverged: the tasks and the prior are finite, but the result is not. Lower the "
        "inner or outer learning rate or the adversary's step_size, or normalise the features."
    )


def _is_finite(values: Iterable[Any]) -> bool:
    return all(value.isfinite().all() for value in values if isinstance(value, Tensor))
