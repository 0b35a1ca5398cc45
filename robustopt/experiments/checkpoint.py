"""Saves and restores the state of a training run."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch

from robustopt.experiments.files import atomic_write

FORMAT = 1


def save(path: Path, settings: dict[str, str], state: dict[str, Any]) -> None:
    with atomic_write(path) as draft:
        torch.save({"format": FORMAT, "settings": settings, "state": state}, draft)


def load(path: Path, settings: dict[str, str]) -> dict[str, Any]:
    """Return the saved state, if it belongs to these settings. Loading runs no code."""
    remedy = "Move it away, or choose another output folder, to start afresh."
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
            version, before = saved["format"], saved["settings"]
        except (RuntimeError, pickle.UnpicklingError, EOFError, OSError, LookupError, TypeError):
            raise ValueError(f"{path} is truncated or is not a checkpoint. {remedy}") from None
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, which needs a newer robustopt.")
    # A setting that only one side knows comes from another release, and is no reason to refuse.
    both = settings.keys() & before.keys()
    changed = [key for key in both if _placeless(settings[key]) != _placeless(before[key])]
    if changed:
        details = "; ".join(f"{k} was {before[k]}, is now {settings[k]}" for k in sorted(changed))
        raise ValueError(f"{path} was saved with other settings: {details}. {remedy}")
    return saved["state"]


def _placeless(setting: str) -> str:
    """Drop the modules from the names of our own classes, which may move between releases."""
    return re.sub(r"\brobustopt\w*(\.\w+)*\.(?=\w)", "", setting)
