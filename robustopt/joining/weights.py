"""A weight that has a value for each task, and stands in the model for a parameter."""

from collections.abc import Callable
from functools import partialmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt.joining.union import Union


class PerTask:
    """Gives each task's rows of a `Union` that task's weight, in the functions listed below.

    Attributes:
        values: ``[tasks, *shape]``.
    """

    def __init__(self, values: Tensor, union: Union) -> None:
        self.values, self.union = values, union
        self.shape, self.dtype, self.device = values.shape[1:], values.dtype, values.device

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.strip("_"), kwargs or {}
        union = next(x.union for x in (*args, *kwargs.values()) if isinstance(x, PerTask))
        if name not in _FUNCTIONS:
            raise TypeError(f"it hands an adapted weight to {name}")
        return _FUNCTIONS[name](union, *args, **kwargs)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def _with(self, operation: Callable[..., Tensor], other: Any) -> Any:
        return _broadcast(operation, self.union, self, other)

    __add__ = __radd__ = partialmethod(_with, torch.add)
    __mul__ = __rmul__ = partialmethod(_with, torch.mul)


def values(union: Union, weight: Any) -> Tensor:
    is_own = isinstance(weight, PerTask)
    return weight.values if is_own else weight.expand(union.tasks, *weight.shape)


def _broadcast(operation: Callable[..., Tensor], union: Union, x: Any, y: Any) -> Any:
    """Apply a commutative operation to a weight and either rows or a number."""
    weight, other = (x, y) if isinstance(x, PerTask) else (y, x)
    if not isinstance(other, Tensor):
        return PerTask(operation(weight.values, other), union)
    if (missing := other.ndim - len(weight.shape)) < 0 or not (missing or weight.shape[0] == 1):
        raise TypeError("it has an adapted weight for each row")
    spread = weight.values.reshape(union.tasks, *[1] * missing, *weight.shape)
    return operation(union.by_task(other), spread).flatten(0, 1)


def _matmul(union: Union, x: Tensor, weight: Any, bias: Any = None) -> Tensor:
    rows, matrix = union.by_task(x).flatten(1, -2), values(union, weight)
    if bias is None:
        return torch.bmm(rows, matrix).view(*x.shape[:-1], -1)
    return torch.baddbmm(values(union, bias)[:, None], rows, matrix).view(*x.shape[:-1], -1)


def _linear(union: Union, x: Tensor, weight: Any, bias: Any = None) -> Tensor:
    return _matmul(union, x, PerTask(values(union, weight).mT, union), bias)


def _embedding(union: Union, ids: Tensor, table: PerTask, **options: Any) -> Tensor:
    if options["padding_idx"] is not None or options["max_norm"] or options["scale_grad_by_freq"]:
        raise TypeError("it adapts an embedding that has options")
    ids = union.by_task(ids)
    tasks = torch.arange(union.tasks, device=ids.device).view(-1, *[1] * (ids.ndim - 1))
    return table.values[tasks, ids].flatten(0, 1)


def _layer_norm(union: Union, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Tensor:
    return affine(F.layer_norm(x, shape, eps=eps), weight, bias)


def affine(x: Tensor, gain: Any, bias: Any) -> Tensor:
    x = x if gain is None else gain * x
    return x if bias is None else bias + x


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "linear": _linear,
    "matmul": _matmul,
    "embedding": _embedding,
    "layer_norm": _layer_norm,
    "add": lambda *args: _broadcast(torch.add, *args),
    "mul": lambda *args: _broadcast(torch.mul, *args),
}
