"""Gives a file's bytes or its text."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import charset_normalizer
import fsspec

File = str | PathLike[str]


def suffix(path: File) -> str:
    """Return a file's type in lower case, looking through compression."""
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", Path(path).name.lower())).suffix


@contextmanager
def unpacking(path: File, form: str) -> Iterator[None]:
    """Report a container that cannot be opened, for which libraries raise errors of any type."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except Exception as error:
        why = str(error).strip().rstrip(".")[:200] or type(error).__name__
        raise ValueError(
            f"{path} is truncated or damaged, or is not {form}: {why}. Save it again."
        ) from error


def read_bytes(path: File) -> bytes:
    """Return a file's content, which may be compressed."""
    with (
        unpacking(path, "what its suffix says"),
        fsspec.filesystem("file").open(str(path), compression="infer") as file,
    ):
        return file.read()


def read_text(path: File) -> str:
    """Return a file's text, which may be compressed, in UTF-8, UTF-16 or Windows-1252."""
    # Ids are no prose. A sample of one byte leaves the choice to what decodes, UTF-8 first.
    found = charset_normalizer.from_bytes(
        read_bytes(path),
        steps=1,
        chunk_size=1,
        threshold=99,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if found is None:
        raise ValueError(f"{path} is not text. Save it as UTF-8, or give it its proper suffix.")
    return _tidied(str(found), path)


def read_unicode(path: File, errors: str = "strict") -> str:
    """Return the text of a format that is UTF-8 by definition, or UTF-16 where it says so."""
    content = read_bytes(path)
    try:
        return _tidied(content.decode(json.detect_encoding(content), errors), path)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: the text is not UTF-8, as this format must be. Mend the line."
        ) from None


def _tidied(text: str, path: File) -> str:
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise ValueError(
            f"{path} is not text: line {line} holds a NUL. Save it as UTF-8, or give it its "
            "proper suffix."
        )
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
