"""Checks a device before any work starts."""

from functools import cache

import torch


def available(device: torch.device | str) -> torch.device:
    """Return the device, or raise a `ValueError` that says why it cannot be used."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"The device {str(device)!r} is not available: {error}") from None


@cache
def keep_freed_memory() -> None:
    """Free one large block, after which glibc keeps smaller ones instead of unmapping them.

    Otherwise each chunk's tensors come as fresh pages, which takes longer than filling them.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")
