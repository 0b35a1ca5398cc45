"""Extra passes over a model that leave no trace in its buffers or in the random state."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

T = TypeVar("T")


class Lender:
    """Gives modules in training mode copies of their buffers, and remembers the originals."""

    def __init__(self) -> None:
        self.originals: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()

    def __call__(self, module: nn.Module, _: Any = None) -> None:
        if module in self.originals or LENDER.get() is not self:
            return
        for layer in module.modules():
            if layer not in self.originals:
                self.originals[layer] = dict(layer._buffers) if layer.training else {}
                for name, buffer in self.originals[layer].items():
                    layer._buffers[name] = None if buffer is None else buffer.clone()


LENDER: ContextVar[Lender | None] = ContextVar("lender", default=None)
"""Set while this thread's writes to buffers are to be thrown away."""


@contextmanager
def scratch_buffers() -> Iterator[None]:
    """Let every module that this thread runs in training mode write to copies of its buffers.

    A global hook finds the modules, because an optimizer knows only their parameters.
    """
    lender = Lender()
    try:
        with setting(LENDER, lender), register_module_forward_pre_hook(lender):
            yield
    finally:
        for layer, buffers in lender.originals.items():
            layer._buffers.update(buffers)


@contextmanager
def borrowed(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Let the block change the tensors in place, and restore them from copies at its end."""
    originals = [tensor.detach().clone() for tensor in tensors]
    try:
        torch.clear_autocast_cache()  # It holds casts of the old values.
        yield
    finally:
        with torch.no_grad():
            for tensor, original in zip(tensors, originals, strict=True):
                tensor.copy_(original)
        torch.clear_autocast_cache()


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set a variable inside the block. Unlike a token, this may end in another context."""
    before = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(before)


class RandomState:
    """A snapshot of the global generators. As a context, it restores them at the end."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()
        self._torch = generator_states()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        self.restore()

    def has_moved(self) -> bool:
        """Tell whether anything has drawn from, or seeded, a generator of the host."""
        now: Any = np.random.get_state()
        same = now[2:] == self._numpy[2:] and now[1].tobytes() == self._numpy[1].tobytes()
        same = same and self._python == random.getstate()
        return not (same and torch.equal(self._torch["cpu"], torch.get_rng_state()))

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        set_generator_states(self._torch)


def generator_states() -> dict[str, Tensor]:
    """Return the state of torch's generator on the CPU, and on each accelerator that is in use."""
    states = {"cpu": torch.get_rng_state()}
    for name in "cuda", "xpu", "mps":
        backend = getattr(torch, name)
        if getattr(backend, "is_initialized", backend.is_available)():
            states |= {
                f"{name}:{n}": backend.get_rng_state(n) for n in range(backend.device_count())
            }
    return states


def set_generator_states(states: dict[str, Tensor]) -> None:
    """Restore those generators, as far as this machine has them."""
    for name, state in states.items():
        device = torch.device(name)
        if device.type == "cpu":
            torch.set_rng_state(state)
        elif device.index < (backend := torch.get_device_module(device)).device_count():
            backend.set_rng_state(state, device.index)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators inside the block, and give the caller's state back after it."""
    with RandomState():
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        yield
