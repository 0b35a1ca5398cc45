"""What a user can say about a table whose layout is ambiguous. It imports nothing heavy."""

import os
from dataclasses import dataclass

_NAMED = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "bar": "|", "space": " "}


@dataclass(frozen=True)
class TableFile:
    """A file, and what is known of its table. `table_file` makes one, and any reader takes it."""

    path: str
    header: bool | int | None = None
    separator: str | None = None

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__


def table_file(
    path: str | os.PathLike[str], *, header: bool | int | None = None, separator: str | None = None
) -> TableFile:
    """Tell any reader how a table is laid out, in place of its path. None leaves that to be found.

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
    return TableFile(os.fspath(path), header, mark)


def stated(path: str | os.PathLike[str]) -> TableFile:
    """Return any path as a `TableFile`."""
    return path if isinstance(path, TableFile) else TableFile(os.fspath(path))
