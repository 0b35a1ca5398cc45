"""What an optimizer that wraps another needs of torch's insides."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

State = dict[str, Any]

lerp_all = torch._foreach_lerp_


def saving(optimizer: Optimizer, make: Callable[[], State]) -> State:
    """Make a state dict, between the optimizer's hooks."""
    for before in optimizer._optimizer_state_dict_pre_hooks.values():
        before(optimizer)
    state = make()
    for after in optimizer._optimizer_state_dict_post_hooks.values():
        state = state if (changed := after(optimizer, state)) is None else changed
    return state


def loading(optimizer: Optimizer, state: State, load: Callable[[State], None]) -> None:
    """Load a state dict, between the optimizer's hooks."""
    state = dict(state)
    for before in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state = state if (changed := before(optimizer, state)) is None else changed
    load(state)
    for after in optimizer._optimizer_load_state_dict_post_hooks.values():
        after(optimizer)


def stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    """Return what changes whenever a gradient is replaced or added to."""
    return None if gradient is None else (id(gradient), gradient._version)


def total_norm(tensors: list[Tensor]) -> float:
    """Return a norm of them all that is finite if every entry is."""
    if not tensors:
        return 0.0
    norms = torch._foreach_norm(tensors)
    if not all(each.is_cpu for each in norms):  # Each read from another device waits for it.
        norms = (torch.stack([each.to(norms[0].device) for each in norms]).sum(),)
    norm = sum(each.item() for each in norms)
    # The squares of finite entries may overflow, which the slower maximum cannot.
    return norm if math.isfinite(norm) else float(torch.nn.utils.get_total_norm(tensors, math.inf))
