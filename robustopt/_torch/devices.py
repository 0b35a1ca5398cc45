"""Checks a device before any work starts."""

import torch


def available(device: torch.device | str) -> torch.device:
    """Return the device, or raise a `ValueError` that says why it cannot be used."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"The device {str(device)!r} is not available: {error}") from None
