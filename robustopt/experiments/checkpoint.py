"""Saves and restores the state of a training run."""

import io
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch

from robustopt import adversaries
from robustopt.adapter import AdversarialAdapter
from robustopt.experiments.files import atomic_write
from robustopt.extension.settings import Settings
from robustopt.sharpness import SharpnessMetaOptimizer

FORMAT = 3

Migrate = Callable[[dict[str, Any]], Any]

_DEFAULTS_OF_FORMAT_1 = {
    "adaptation": {"adversary": {"name": "Wasserstein"}, "query_adversary": None},
    "sharpness": {"radius": 0.05, "probability": 0.01},
}
_SHARPNESS = "radius", "probability", "direction", "adaptive", "average"

_UNREADABLE = (
    *(RuntimeError, EOFError, OSError, LookupError, TypeError),
    *(pickle.UnpicklingError, zipfile.BadZipFile),
)


def save(path: Path, settings: dict[str, str], state: dict[str, Any]) -> None:
    # Given a path, torch reports a full disk as a broken archive.
    torch.save({"format": FORMAT, "settings": settings, "state": state}, content := io.BytesIO())
    with atomic_write(path) as draft:
        draft.write_bytes(content.getbuffer())


def load(path: Path, settings: dict[str, str], migrate: Migrate | None = None) -> dict[str, Any]:
    """Return the saved state, if it belongs to these settings. Loading runs no code."""
    remedy = "Move it away, or choose another output folder, to start afresh."
    with path.open("rb") as file:
        try:
            # torch stores a checksum with each tensor, and does not read it.
            if zipfile.ZipFile(file).testzip() is not None:
                raise zipfile.BadZipFile
            file.seek(0)
            saved = torch.load(file, map_location="cpu", weights_only=True)
            version, before = saved["format"], saved["settings"]
        except _UNREADABLE:
            raise ValueError(
                f"{path} is truncated or damaged, or is not a checkpoint. {remedy}"
            ) from None
    if version not in range(1, FORMAT + 1):
        raise ValueError(f"{path} has format {version}, which needs a newer robustopt.")
    if migrate is not None:
        migrate(saved)
    state = {"defaults": _DEFAULTS_OF_FORMAT_1, **saved["state"]}
    if version < 3:  # These runs kept no average, and only the CPU's generator.
        sharpness = {"average": False, **state["defaults"]["sharpness"]}
        state["defaults"] = state["defaults"] | {"sharpness": sharpness}
        state["random"] = {"cpu": state["random"]}
        settings = {k: v.replace("'sharpness.average', ", "") for k, v in settings.items()}
    # A setting that only one side knows comes from another release, and is no reason to refuse.
    both = settings.keys() & before.keys()
    changed = [key for key in both if _placeless(settings[key]) != _placeless(before[key])]
    if changed:
        named = [key for key in sorted(changed) if key not in ("data", "data, in detail")]
        details = "; ".join(f"{key} was {before[key]}, is now {settings[key]}" for key in named)
        details = (
            details or "the data, or what the backbone or the sampler makes of it, has changed"
        )
        raise ValueError(f"{path} was saved with other settings: {details}. {remedy}")
    return state


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The claim ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"Another run is writing to {folder}. Choose another output.") from None
    with lock:
        yield


def defaults(adapter: AdversarialAdapter, optimizer: SharpnessMetaOptimizer) -> dict[str, Any]:
    """Return, as plain values, the wrappers' settings that were left to their defaults."""

    def plain(value: Any) -> Any:
        return (
            {"name": type(value).__name__, **dict(value)} if isinstance(value, Settings) else value
        )

    return {
        "adaptation": {k: plain(v) for k, v in adapter.settings.items() if k not in adapter.given},
        "sharpness": {k: optimizer.settings[k] for k in _SHARPNESS if k not in optimizer.given},
    }


def restore_defaults(saved: dict[str, Any], wrapper: Any) -> None:
    """Give a wrapper the defaults that a run began with, wherever it still has defaults."""
    given = wrapper.given
    for key, value in saved.items():
        if key not in given:
            if isinstance(value, dict):
                fields = dict(value)
                value = getattr(adversaries, fields.pop("name"))(**fields)
            setattr(wrapper, key, value)
    vars(wrapper)["given"] = given


def _placeless(setting: str) -> str:
    """Drop the modules from the names of our own classes, which may move between releases."""
    return re.sub(r"\brobustopt\w*(\.\w+)*\.(?=\w)", "", setting)
