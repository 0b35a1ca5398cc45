"""Writes files so that a reader finds the old one or the new one, never half of either."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces ``path`` if the block succeeds."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is not a regular file. Name a file to write.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder:
        draft = Path(folder, target.name)
        try:
            yield draft
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
        except OSError as error:
            error.filename = os.fspath(path) if error.errno else None
            raise
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
