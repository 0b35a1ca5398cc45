"""Divides a batch into chunks that fit a memory budget."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from robustopt.algorithms.descent import Order
from robustopt.engine.batch import Batch
from robustopt.tasks import Tasks


def default_budget(device: torch.device) -> float:
    """Return megabytes. On a CPU, chunks near the size of the cache are also the fastest."""
    return 64 if device.type == "cpu" else 4000


def task_megabytes(batch: Batch, task: Tasks, updates: int, order: Order) -> float:
    """Estimate the peak memory of one task, from what a forward pass keeps for the backward one."""
    given = [*batch.module.parameters(), *tree_leaves(vars(task))]
    shared = {_address(tensor) for tensor in given if isinstance(tensor, Tensor)}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> None:
        if (address := _address(tensor)) not in shared:
            kept[address] = tensor.nbytes

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        batch.learner(batch.support)
    activations = sum(kept.values())
    weights = sum(weight.nbytes for weight in batch.learner.copies)
    queries = activations * task.query_y.shape[1] / task.support_y.shape[1]
    passes = updates if order is Order.SECOND else 0
    return ((3 * passes + 4) * activations + (passes + 3) * weights + 2 * queries) / 1e6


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


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)
