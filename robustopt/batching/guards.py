"""Watches the torch functions that Python code calls, to tell whether it does what it did before.

Between two calls a model may change in ways that no inspection finds: a global, a closure, a
field of its configuration. So its code is run again, on stand-ins that cost no arithmetic.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustopt._torch.dispatch import is_any_autocast_enabled, is_outside_custom_function
from robustopt._torch.trees import tree_map_only

PLAIN = (
    *(bool, int, float, complex, str, range, type(None), type(...), np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
"""Values that cannot change, and so can stand in a trace."""

_SIZES = {"shape", "size", "__len__", "numel", "nelement"}
_FACTS = {
    *("dim", "ndim", "ndimension", "dtype", "device", "layout", "element_size", "get_device"),
    *("is_cpu", "is_cuda", "is_mps", "is_meta", "is_nested", "is_sparse", "is_sparse_csr"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_quantized", "_set_grad_enabled"),
}
_TAG = "_robustopt_number"


class Refusal(BaseException):
    """The code cannot be batched, for the reason given. No ``except Exception`` swallows it."""


class Changed(BaseException):
    """The code no longer does what its trace says."""


class Differs(Exception):
    """The tasks' values would lead to another branch, or another shape, than the traced one.

    Attributes:
        agreeing: The tasks that do follow the trace, if any do.
        by_number: Whether they differ in a number, rather than in a yes or no.
    """

    def __init__(self, agreeing: Tensor | None = None, by_number: bool = False) -> None:
        self.agreeing, self.by_number = agreeing, by_number


class _Untraced:
    """Stands for an object that a model returns beside its tensors, such as a cache."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Refusal("reads an output that is no tensor")


UNTRACED = _Untraced()


class Given(NamedTuple):
    """A tensor that the code was given or found, by its place among those."""

    place: int


class Call(NamedTuple):
    """A function with its encoded arguments, and its result made of stand-ins."""

    signature: tuple[Any, ...]
    result: Any


class Watch(TorchFunctionMode):
    """Describes each call in a form that can be compared.

    Args:
        token: Marks the tensors that the watched calls made.
        names: The names of the model's parameters and buffers, by their ``id``.

    Attributes:
        given: Every other tensor, in the order of first use.
        kinds: The name, shape, type and device of each of them.
        reads_sizes: Whether the code asked for the size of anything but a named tensor.
    """

    def __init__(self, token: object, names: Mapping[int, str]) -> None:
        super().__init__()
        self.token, self.names = token, names
        self.given: list[Tensor] = []
        self.kinds: list[tuple[Any, ...]] = []
        self.reads_sizes = False
        self._places: dict[int, Given] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _FACTS or name in _SIZES:
            self.reads_sizes |= name in _SIZES and id(args[0]) not in self.names
            return func(*args, **kwargs)
        if not is_outside_custom_function():
            raise Refusal("has an autograd.Function, whose backward pass a trace would miss")
        signature = (
            func,
            self.encode(args),
            kwargs and (*kwargs, self.encode((*kwargs.values(),))),
            torch.is_grad_enabled(),
            is_any_autocast_enabled(),
        )
        return self.answer(signature, func, args, kwargs)

    def answer(self, signature: Any, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            number = self.number(value)
            return self.place(value) if number is None else number
        if isinstance(value, PLAIN) or value is UNTRACED:
            return type(value), value
        if isinstance(value, tuple | list):
            return type(value), *map(self.encode, value)
        if isinstance(value, slice):
            return slice, *map(self.encode, (value.start, value.stop, value.step))
        raise Refusal(f"hands a {type(value).__name__} to torch, or returns one")

    def number(self, tensor: Tensor) -> int | None:
        """Return the number of a tensor that a watched call made."""
        token, number = vars(tensor).get(_TAG, (None, None))
        return number if token is self.token else None

    def tag(self, tensor: Tensor, number: int) -> Tensor:
        vars(tensor)[_TAG] = self.token, number
        return tensor

    def place(self, tensor: Tensor) -> Given:
        if id(tensor) not in self._places:
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested:
                raise Refusal(f"uses a {type(tensor).__name__} that is no ordinary tensor")
            self._places[id(tensor)] = Given(len(self.given))
            self.given.append(tensor)
            name = self.names.get(id(tensor))
            self.kinds.append((name, tensor.shape, tensor.dtype, tensor.device, tensor.layout))
            self.admit(tensor)
        return self._places[id(tensor)]

    def admit(self, tensor: Tensor) -> None:
        raise NotImplementedError


class Guard(Watch):
    """Answers each call from a trace, and raises `Changed` at the first one that differs."""

    def __init__(
        self, token: object, names: Mapping[int, str], calls: Sequence[Call], kinds: Sequence[Any]
    ) -> None:
        super().__init__(token, names)
        self.remaining = iter(calls)
        self._kinds = iter(kinds)

    def answer(self, signature: Any, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = next(self.remaining, None)
        if call is None or call.signature != signature:
            raise Changed
        if isinstance(call.result, Tensor):
            return call.result
        return tree_map_only(Returned, lambda kept: self.given[kept.place], call.result)

    def admit(self, tensor: Tensor) -> None:
        if self.kinds[-1] != next(self._kinds, None):
            raise Changed


class Returned:
    """Stands in a result for a given tensor that a call handed back."""

    def __init__(self, place: int) -> None:
        self.place = place


def is_traced(tensor: Tensor) -> bool:
    """Tell whether a watched call made the tensor."""
    return _TAG in vars(tensor)


def name_of(func: Any) -> str:
    """Name a torch function, or the attribute of a tensor that it reads."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name
