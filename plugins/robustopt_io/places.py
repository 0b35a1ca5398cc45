"""The folder of named datasets."""

import os
from pathlib import Path


def data_path(place: str) -> Path:
    """Return a place in the folder that ``ROBUSTOPT_DATA`` names, or say how to provide it."""
    root = os.environ.get("ROBUSTOPT_DATA")
    if root and Path(root, place).exists():
        return Path(root, place)
    found = f"{root} does not" if root else "it is not set"
    raise FileNotFoundError(f"Set ROBUSTOPT_DATA to a folder that holds {place} ({found}).")
