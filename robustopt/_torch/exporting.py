"""Turns a clone, whose weights are any tensors, back into an ordinary module."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from robustopt._torch.trees import tensors


@torch.inference_mode(False)
def standalone(module: nn.Module) -> nn.Module:
    """Return a deep copy with real parameters and no history. Frozen ones are copied on write."""
    copies: dict[int, Any] = {}
    for layer in module.modules():
        # A pass may have left notes on a layer, and only a tensor without history can be copied.
        notes = (v for v in vars(layer).values() if isinstance(v, Tensor | list | tuple | dict))
        copies |= {id(t): t.detach().clone() for t in tensors(*notes) if not t.is_leaf}
    for weight in module.parameters():
        own = weight.detach().clone() if weight.requires_grad else _lazy_copy(weight)
        copies[id(weight)] = nn.Parameter(own, weight.requires_grad)
    for buffer in module.buffers():
        copies[id(buffer)] = buffer.detach().clone()
    return copy.deepcopy(module, copies)


def _lazy_copy(weight: Tensor) -> Tensor:
    """Return a copy that shares the weight's memory until either of them is written to."""
    if not (weight.is_cpu or weight.is_cuda) or type(weight.detach()) is not Tensor:
        return weight.detach().clone()
    if not weight.untyped_storage().resizable():  # Torch cannot share a file's mapped memory so.
        weight.data = weight.detach().clone()
    return torch._lazy_clone(weight.detach())
