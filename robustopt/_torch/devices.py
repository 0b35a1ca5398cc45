"""Checks a device before any work starts."""

from functools import cache
from typing import Any

import torch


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
