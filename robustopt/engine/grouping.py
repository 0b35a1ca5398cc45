"""Finds batches among tasks whose inputs differ in more than their number of samples."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustopt._torch.borrowing import scratch_buffers
from robustopt._torch.dispatch import WithoutChance
from robustopt._torch.trees import tensors, tree_flatten
from robustopt.tasks import Ragged, Tasks, batched, call


def groups(tasks: Tasks) -> list[list[int]]:
    """Return the places of tasks that are alike, group by group."""
    found = defaultdict(list)
    for place, task in enumerate(tasks):
        found[_kind(*task[:2]), _kind(*task[2:])].append(place)
    return list(found.values())


def _kind(x: Any, y: Any) -> Hashable:
    leaves, structure = tree_flatten((x, y))
    # The number of samples may differ, if it is the first axis of every tensor.
    lead = int(len({tensor.shape[:1] for tensor in tensors(leaves)}) == 1)
    kinds = ((v.shape[lead:], v.dtype, v.device) if torch.is_tensor(v) else id(v) for v in leaves)
    return str(structure), *kinds


def lengthened(tasks: Tasks) -> Tasks | None:
    """Pad token sequences to one length, if all come with an ``attention_mask``."""
    parts = [x for task in tasks for x in (task.support_x, task.query_x)]
    if not all(map(_is_masked, parts)) or len({tuple(x) for x in parts}) > 1:
        return None
    longest = max(x["attention_mask"].shape[1] for x in parts)
    inputs = []
    for start, mask in enumerate([tasks.support_mask, tasks.query_mask]):
        own = [_longer(x, longest) for x in parts[start::2]]
        inputs.append(batched(own, mask, [len(x["attention_mask"]) for x in own]))
    if any(isinstance(x, Ragged) for x in (*inputs, tasks.support_y, tasks.query_y)):
        return None
    return replace(tasks, support_x=inputs[0], query_x=inputs[1])


def ignores_padding(model: nn.Module, x: Mapping[str, Tensor]) -> bool:
    """Tell whether masked tokens at the end leave all of the model's outputs as they are."""
    with torch.no_grad(), scratch_buffers(), WithoutChance():
        try:
            longer = tensors(call(model, _longer(x, x["attention_mask"].shape[1] + 1)))
        except (RuntimeError, IndexError, ValueError):  # The model takes no longer input.
            return False
        pairs = list(zip(tensors(call(model, x)), longer, strict=True))
    return all(
        a.shape == b.shape and (a - b).float().norm() <= 30 * _precision(a) * a.float().norm()
        for a, b in pairs
    )


def _precision(x: Tensor) -> float:
    return torch.finfo(x.dtype).eps if x.is_floating_point() else 0.0


def _is_masked(x: Any) -> bool:
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return False
    return all(isinstance(part, Tensor) and part.shape[:2] == mask.shape for part in x.values())


def _longer(x: Mapping[str, Tensor], length: int) -> dict[str, Tensor]:
    return {k: F.pad(v, [0, 0] * (v.ndim - 2) + [0, length - v.shape[1]]) for k, v in x.items()}
