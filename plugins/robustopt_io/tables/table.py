"""Reads a table as cells, and keeps each row's line for error messages."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import robustopt as ro
from robustopt_io.content import File, read_bytes, suffix, unpacking
from robustopt_io.layout import stated
from robustopt_io.spelling import as_text
from robustopt_io.tables.delimited import read_lines, split
from robustopt_io.tables.names import name_of
from robustopt_io.tables.trimming import trimmed

FORMULA = r"[=+\-@\t\r]"
"""A spreadsheet evaluates a cell that starts with one of these."""

PACKED = (".parquet", ".pq", ".xlsx")
"""The suffixes of tables that are not text."""


@dataclass(frozen=True)
class Table:
    """A file's rows.

    Attributes:
        path: The file.
        cells: Indexed by line, with columns numbered from 0. An empty cell is ``""``.
        names: The header in lower case; None until one is found.
        typed: It comes from Parquet or a DataFrame, so it has no title, totals or marks on text.
    """

    path: File
    cells: pd.DataFrame
    names: list[str] | None = None
    typed: bool = False

    def column(self, choice: str) -> int:
        """Find a column by its name, or by its position from 1."""
        name, width = name_of(choice), self.cells.shape[1]
        # pandas names columns 0, 1, 2, where a number still means a position.
        counted = self.names == [str(position) for position in range(width)]
        if self.names and name in self.names and not (counted and name != "0"):
            return self.names.index(name)
        if name.isdecimal() and 1 <= int(name) <= width:
            return int(name) - 1
        known = self.names or [str(position + 1) for position in range(width)]
        raise ValueError(f"{self.path} has no column {choice!r}. {ro.hint(name, known)}")

    def matching(self, pattern: str) -> list[int]:
        """Return the columns whose names match."""
        return [i for i, name in enumerate(self.names or ()) if re.fullmatch(pattern, name[:80])]

    def text(self, column: int, what: str | None = None) -> pd.Series:
        """Return a column as text. If ``what`` names its content, no cell may be empty."""
        values = as_text(self.cells[column])
        if what is not None and (empty := values == "").any():
            raise self.error(
                empty.idxmax(),
                f"the {what} is missing. Give it, or delete a row of units or totals",
            )
        if self.typed or suffix(self.path) in PACKED or not values.str.startswith("'").any():
            return values
        # This takes back the apostrophe that `write_table` puts before a formula.
        return values.str.replace(f"^'('*{FORMULA})", r"\1", regex=True)

    def title(self, column: int) -> str:
        """Return a column's name, or else its place."""
        return (
            self.names[column] if self.names else f"column {column + 1} of {Path(self.path).name}"
        )

    def kind(self, column: int) -> str:
        """Return what a column's name says its nodes are: ``movie`` for ``movieId``."""
        name = self.names[column][:80] if self.names else ""
        return re.sub(r"[ _.-]*\d*[ _.-]*(id)?[ _.-]*(\d+|(?<=[ _.-])[ab])?$", "", name)

    def error(self, line: Any, problem: str) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {problem}.")


Source: TypeAlias = File | Table | pd.DataFrame | pd.Series
"""What a reader takes."""


def opened(source: Source) -> File | Table:
    """Return a source's table, or its path if it holds arrays or JSON."""
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.Series | pd.DataFrame):
        frame = pd.DataFrame(source)
        # One column holds values, and the index their nodes.
        frame = frame.rename_axis(frame.index.name or "node") if frame.shape[1] == 1 else frame
        return from_frame(frame, "The DataFrame")
    return source if suffix(source) in (".npy", ".npz", ".mat", ".json") else read_table(source)


def read_table(path: File, text: str | None = None) -> Table:
    """Read Parquet, the first sheet of a workbook, or delimited text, which may be at hand."""
    if suffix(path) not in PACKED:
        text = read_lines(path) if text is None else text
        return Table(path, trimmed(split(text, path), path, text.startswith('"')))
    source = io.BytesIO(read_bytes(path))
    if suffix(path) != ".xlsx":
        with unpacking(path, "Parquet"):
            # Beside a null, a long integer would lose digits as a float.
            whole = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
            frame = pq.read_table(source).to_pandas(types_mapper=whole.get)
        return from_frame(frame, path)
    with unpacking(path, "a workbook"):
        cells = pd.read_excel(source, header=None, dtype=str, na_filter=False).fillna("")
    cells, header = cells.set_axis(cells.index + 1), stated(path).header
    return Table(path, trimmed(cells.loc[int(header or 1) :], path))


def from_frame(frame: pd.DataFrame, path: File) -> Table:
    index = frame.index
    if any(index.names) or index.dtype.kind not in "iu":
        frame = frame.reset_index(names=[n or "" for n in index.names], allow_duplicates=True)
    elif not index.equals(pd.RangeIndex(len(frame))):
        # These may be ids, or the numbers of filtered rows. Last, they shift no position.
        frame.insert(frame.shape[1], "", index, allow_duplicates=True)
    for name, column in frame.select_dtypes(exclude="number").items():
        if any(map(pd.api.types.is_list_like, column.dropna().iloc[:1])):
            raise ValueError(f"{path}: {name!r} holds lists. Give each value its own column.")
    cells = frame.set_axis(range(frame.shape[1]), axis=1).set_axis(range(1, len(frame) + 1))
    return Table(
        path, cells, [name_of(name) for name in as_text(list(map(str, frame.columns)))], True
    )
