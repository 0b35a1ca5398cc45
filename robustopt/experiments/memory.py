"""Refuses work that this process cannot hold, before it starts."""

import math
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode

CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup", n) for n in ("memory.max", "memory/memory.limit_in_bytes")
]
_FACTORIES = torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn


def require_memory(work: str, floats: float, remedy: str) -> None:
    """Raise a `MemoryError` if the machine or container cannot hold so many float32 numbers."""
    texts = [file.read_text().strip() for file in CONTAINER_LIMITS if file.is_file()]
    present = min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, texts))])
    if 4 * floats > present:
        raise MemoryError(
            f"{work} needs about {4 * floats / 1e9:.3g} GB, and this process may have "
            f"{present / 1e9:.3g} GB. {remedy}"
        )


class Affordable(TorchFunctionMode):
    """Stops the building of a model as soon as it is too large to keep so many copies of."""

    def __init__(self, copies: int) -> None:
        super().__init__()
        self._copies, self._floats = copies, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES and args:
            self._floats += math.prod(args[0] if isinstance(args[0], tuple | list) else args)
            if self._floats > 10**6:
                require_memory("The model", self._copies * self._floats, "Make it narrower.")
        return func(*args, **(kwargs or {}))
