"""What a user can say about a table whose layout is ambiguous. It imports nothing heavy."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # Path itself takes subclasses only from Python 3.12.

_NAMED = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "bar": "|", "space": " "}


class TableFile(_Path):
    """A path that also states its table's layout. `table_file` makes one."""

    header: bool | int | None = None
    separator: str | None = None


def table_file(
    path: str | os.PathLike[str], *, header: bool | int | None = None, separator: str | None = None
) -> TableFile:
    """Return a path that tells any reader how its table is laid out. None leaves that to be found.

    Args:
        path: The file.
        header: Whether the table has a header, or the header's line, counted from 1.
        separator: One character, or ``"comma"``, ``"semicolon"``, ``"tab"``, ``"bar"`` or
            ``"space"``, which stands for any run of white space.
    """
    if header is not None and header is not False and not (isinstance(header, int) and header > 0):
        raise ValueError(f"The header is yes, no or a line from 1, not {header!r}.")
    mark = None if separator is None else _NAMED.get(separator, separator)
    if mark is not None and (len(mark.encode()) != 1 or mark in '"\r\n'):
        raise ValueError(
            "The separator is comma, semicolon, tab, bar, space or one ASCII character, "
            f"not {separator!r}."
        )
    file = TableFile(path)
    file.header, file.separator = header, mark
    return file


def stated(path: str | os.PathLike[str]) -> TableFile:
    """Return any path as a `TableFile`."""
    return path if isinstance(path, TableFile) else TableFile(path)
