"""Divides a batch into chunks."""

import math
from collections.abc import Iterator

from robustopt.tasks import Tasks


def chunks(runs: int, tasks: Tasks, most: int) -> Iterator[tuple[slice, Tasks]]:
    """Yield chunks of nearly equal size with their runs: whole runs, or parts of one."""
    each = len(tasks) // runs
    if most >= len(tasks):
        yield slice(None), tasks
    elif most >= each:
        for start, stop in _parts(runs, most // each):
            yield slice(start, stop), tasks[start * each : stop * each]
    else:
        for run in range(runs):
            for start, stop in _parts(each, most):
                yield slice(run, run + 1), tasks[run * each + start : run * each + stop]


def _parts(count: int, most: int) -> list[tuple[int, int]]:
    parts = math.ceil(count / most)
    return [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
