"""Cheap copies of a module whose weights can be replaced by any tensors."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

from robustopt._torch.borrowing import LENDER

M = TypeVar("M", bound=nn.Module)


def clone_module(module: M, _twins: dict[int, Any] | None = None) -> M:
    """Copy a module's structure. The copy shares every tensor with the original."""
    twins = {} if _twins is None else _twins
    if id(module) not in twins:
        twin = twins[id(module)] = object.__new__(type(module))
        vars(twin).update(
            vars(module),
            _parameters=dict(module._parameters),
            _buffers=dict(module._buffers),
            _modules={
                name: None if child is None else clone_module(child, twins)
                for name, child in module._modules.items()
            },
            _compiled_call_impl=None,
        )
        rebind(twin, module)
    return twins[id(module)]


def rebind(twin: nn.Module, original: nn.Module) -> None:
    """Point the methods that a copy took over as attributes at the copy.

    torch-geometric's ``Sequential`` stores its ``forward`` this way, so that a copy of it would
    go on running the original's weights. So would one of a model from ``torch.compile``.
    """
    own = vars(twin)
    for name, value in own.items() if MethodType in map(type, own.values()) else ():
        if type(value) is MethodType and value.__self__ is original:
            own[name] = MethodType(value.__func__, twin)
    if "_orig_mod" in twin._modules:
        own["forward"] = MethodType(_uncompiled, twin)


def _uncompiled(compiled: Any, *args: Any, **kwargs: Any) -> Any:
    return compiled._modules["_orig_mod"](*args, **kwargs)


@contextmanager
def snapshot(module: M) -> Iterator[M]:
    """Yield a copy for one pass, and then hand the module whatever that pass stored.

    Activation checkpointing runs layers again during the backward pass, by which time the module
    has other weights. The copy keeps those of its own pass, and its hooks.
    """
    if (lender := LENDER.get()) is not None:
        lender(module)
    twins: dict[int, Any] = {}
    twin = clone_module(module, twins)
    pairs = [(layer, twins[id(layer)]) for layer in module.modules()]
    for layer, copy in pairs:
        if lender is not None:
            lender.originals[copy] = {}
        if layer._forward_hooks:
            copy._forward_hooks = layer._forward_hooks.copy()
    before = [dict(vars(copy)) for _, copy in pairs]
    yield twin
    for (layer, copy), old in zip(pairs, before, strict=True):
        layer._buffers.update(copy._buffers)
        for key, value in vars(copy).items():
            if value is not old.get(key, old):
                vars(layer)[key] = value


def copy_buffers(module: nn.Module) -> None:
    """Give a clone buffers of its own."""
    copies = {id(buffer): buffer.clone() for buffer in module.buffers()}
    for layer in module.modules():
        layer._buffers = {name: copies.get(id(buffer)) for name, buffer in layer._buffers.items()}


class Slots:
    """The places where a module keeps its parameters. Tied places count as one.

    Args:
        module: A copy, since `fill` changes it.
        names: The parameters to manage; by default, all that require a gradient.
    """

    def __init__(self, module: nn.Module, names: Collection[str] | None = None) -> None:
        found: dict[int, tuple[str, Tensor, list[tuple[dict[str, Any], str]]]] = {}
        for prefix, layer in module.named_modules():
            for key, weight in layer._parameters.items():
                if weight is not None:
                    name = f"{prefix}.{key}" if prefix else key
                    entry = found.setdefault(id(weight), (name, weight, []))
                    entry[2].append((layer._parameters, key))
        self._places = {
            name: places
            for name, weight, places in found.values()
            if (weight.requires_grad if names is None else name in names)
        }

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def __iter__(self) -> Iterator[Tensor]:
        return (store[key] for (store, key), *_ in self._places.values())

    def fill(self, weights: Iterable[Tensor]) -> None:
        for places, weight in zip(self._places.values(), weights, strict=True):
            for store, key in places:
                store[key] = weight

    def map(self, function: Callable[[Tensor], Tensor]) -> None:
        self.fill([function(weight) for weight in self])
