"""Shims over torch's dispatcher and its operators."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_outside_custom_function = torch._C._is_fwd_grad_enabled
is_tracing = torch._C._len_torch_dispatch_stack
is_transformed = _functorch.is_functorch_wrapped_tensor

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.


def schema(op: Any) -> Any:
    return op._schema


def kernel(op: Any) -> Callable[..., Any]:
    """Return what an operator calls, which spares a frame of Python."""
    return op._op


def has_kernel(op: Any, key: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def composite(op: Any) -> Callable[..., Any] | None:
    """Return torch's definition of an operator in terms of others, if it has one."""
    if not has_kernel(op, _COMPOSITE):
        return None
    return lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs)


def out_of_place(op: Any) -> Any:
    """Return the operator that gives what one in place would write, if there is one."""

    def types(op: Any) -> list[str]:
        return [str(argument.type) for argument in op._schema.arguments]

    packet = getattr(aten, op._opname[:-1], None) if op._opname.endswith("_") else None
    if packet is None or torch.Tag.inplace_view in op.tags:
        return None
    twins = (getattr(packet, name) for name in packet.overloads())
    return next((twin for twin in twins if types(twin) == types(op)), None)


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def vmapped(function: Callable[..., Any], batched: Sequence[bool], *inputs: Tensor) -> Any:
    """Apply ``vmap`` over the inputs that are batched, at a tenth of its usual cost."""
    _load_rules()
    tasks = inputs[batched.index(True)].shape[0]
    level = _functorch._vmap_increment_nesting(tasks, "error")
    try:
        pairs = zip(inputs, batched, strict=True)
        result = function(*(_functorch._add_batch_dim(x, 0, level) if b else x for x, b in pairs))
        if isinstance(result, Tensor):
            return _functorch._remove_batch_dim(result, level, tasks, 0)
        return [_functorch._remove_batch_dim(part, level, tasks, 0) for part in result]
    finally:
        _functorch._vmap_decrement_nesting()


@cache
def _load_rules() -> None:
    """Some of ``vmap``'s rules are written in Python, and load at its first call."""
    torch.vmap(torch.neg)(torch.zeros(1))


class WithoutChance(DispatchMode):
    """Answers this thread's random draws with constants, and so leaves the generators alone."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return without_chance(op, *args, **(kwargs or {}))


def without_chance(op: Any, *args: Any, **kwargs: Any) -> Any:
    name = op._opname.removesuffix("_")
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    if name in ("dropout", "native_dropout"):
        x, share = args[0], args[1] * bool(args[2])
        kept = x * (1 / (1 - share) if share < 1 else 0) if share else x
        return kept if name == "dropout" else (kept, torch.ones_like(kept, dtype=torch.bool))
    if name == "bernoulli":
        return args[0].fill_(1) if op._schema.is_mutable else torch.ones_like(args[0])
    kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
    if name in ("rand", "randn", "rand_like", "randn_like"):
        return (aten.ones_like if "like" in name else aten.ones)(*args, **kwargs).mul_(0.75)
    return op(*args, **kwargs)
