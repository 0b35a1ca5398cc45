"""Checks a device before any work starts, and sets up the CPU for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from threadpoolctl import threadpool_limits


def available(device: torch.device | str) -> torch.device:
    """Return the device, or raise a `ValueError` that says why it cannot be used."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"The device {str(device)!r} is not available: {error}") from None


def rounds_products(device: torch.device) -> bool:
    """Tell whether float32 matrix products may run at a lower precision, such as TF32."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if hasattr(torch.backends, "fp32_precision"):
        return backend.matmul.fp32_precision not in ("ieee", "none")
    return torch.get_float32_matmul_precision() != "highest"


@cache
def keep_freed_memory() -> None:
    """Free one large block, after which glibc keeps smaller ones instead of unmapping them.

    Otherwise each chunk's tensors come as fresh pages, which takes longer than filling them.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


@contextmanager
def threads_for(operations: float) -> Iterator[None]:
    """Run the block on one thread if its steps have too few operations to gain from more.

    Threads wait for each other at every operation, which on a busy machine takes many times as
    long as small work does. ``OMP_NUM_THREADS`` and ``MKL_NUM_THREADS`` overrule this.
    """
    threads = torch.get_num_threads()
    if operations > 1e8 or {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        yield
        return
    try:
        with threadpool_limits(1):
            torch.set_num_threads(1)
            yield
    finally:
        torch.set_num_threads(threads)
