"""Extra passes over a model that leave no trace in its buffers or in the random state."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook


@contextmanager
def scratch_buffers() -> Iterator[None]:
    """Let every module that this thread runs in training mode write to copies of its buffers.

    A global hook finds the modules, because an optimizer knows only their parameters.
    """
    originals: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()
    thread = threading.get_ident()

    def lend_copies(module: nn.Module, _: Any) -> None:
        if module in originals or threading.get_ident() != thread:
            return
        for layer in module.modules():
            if layer not in originals:
                originals[layer] = dict(layer._buffers) if layer.training else {}
                for name, buffer in originals[layer].items():
                    layer._buffers[name] = None if buffer is None else buffer.clone()

    try:
        with register_module_forward_pre_hook(lend_copies):
            yield
    finally:
        for layer, buffers in originals.items():
            layer._buffers.update(buffers)


class RandomState:
    """A snapshot of the global generators of torch, NumPy and Python."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._cuda:
            torch.cuda.set_rng_state_all(self._cuda)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators inside the block, and give the caller's state back after it."""
    before = RandomState()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        yield
    finally:
        before.restore()
