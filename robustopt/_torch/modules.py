"""Reads what a module keeps in private: its hooks, and the stores of its tensors."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.modules import module as registry
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from robustopt._torch.borrowing import Lender

STANDARD = vars(nn.Module()).keys() - {"training"} | {"_compiled_call_impl"}
"""The attributes that every module has."""


def stores(layer: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return layer._parameters, layer._buffers


def children(layer: nn.Module) -> Iterable[nn.Module | None]:
    """Unlike the method of this name, it repeats a child that stands in two places."""
    return layer._modules.values()


def has_global_hooks() -> bool:
    return bool(
        registry._global_forward_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
        or not all(isinstance(hook, Lender) for hook in registry._global_forward_pre_hooks.values())
    )


def has_hooks(layer: nn.Module) -> bool:
    """Tell whether the layer or a weight of it has a hook, other than one that computes weights."""
    if layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        return True
    for weight in layer._parameters.values():
        if weight is not None and (weight._backward_hooks or weight._post_accumulate_grad_hooks):
            return True
    hooks = layer._forward_pre_hooks
    return bool(hooks) and not all(
        isinstance(hook, WeightNorm | BasePruningMethod) for hook in hooks.values()
    )


def set_only_hook(twin: nn.Module, hook: Any) -> None:
    """Give a clone a forward hook, without touching the table that it shares with the original."""
    twin._forward_hooks = {-1: hook}
