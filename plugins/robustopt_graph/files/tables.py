"""Reads a table as text cells, and keeps each row's line for error messages."""

import csv
import io
import logging
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import charset_normalizer
import fsspec
import numpy as np
import pandas as pd

import robustopt as ro

log = logging.getLogger(__name__)

File = Path | str

FORMULA = r"[=+\-@\t\r]"
"""A spreadsheet evaluates a cell that starts with one of these."""

_SAMPLE = 200
_QUOTED = r'(?<![^\s,;|])"[^"]*(?:""[^"]*)*"'
_COMMENT = re.compile(r"^[ \t]*[#%]+(?:[ \t].*)?$", re.MULTILINE)
_ID = re.compile(r"\w+(_id|Id|ID)")
_HEADING = re.compile(
    r"|(node|vertex|id|source|src|target|dst|from|to|label|class|name)[ _-]?(node)?[ _-]?(id)?"
    r"(_[12])?"
)


@dataclass(frozen=True)
class Table:
    """A file's rows.

    Attributes:
        path: The file.
        cells: Indexed by line, with columns numbered from 0. An empty cell is ``""``.
        names: The header in lower case; None until one is found.
    """

    path: File
    cells: pd.DataFrame
    names: list[str] | None = None

    def headed(self, keys: int, known: Sequence[Any] = (), named: bool = False) -> "Table":
        """Take the first row for the header, unless it is like the others.

        Args:
            keys: How many leading columns hold ids.
            known: Ids from other files.
            named: The user has named columns, so there is a header.
        """
        if self.names is not None:
            return self
        first, body = self.cells.iloc[0], self.cells.iloc[1:]
        names = [name.lstrip("#").strip().casefold() for name in first]
        if not named:
            ids = [pd.Index(known, dtype=str), *(body[key] for key in body.columns[:keys])]
            if any(column.isin(first[:keys]).any() for column in ids):
                return self
            if not any(map(_HEADING.fullmatch, names[: max(keys, 2)])):
                below = {c: ["0", *body[c].iloc[:_SAMPLE]] for c in body.columns[:3]}
                if any(_shape(first[c]) in map(_shape, cells) for c, cells in below.items()):
                    return self
                log.warning("%s: line %d is read as the header.", self.path, first.name)
        return replace(self, cells=body, names=names)

    def column(self, choice: str) -> int:
        """Find a column by its name, or by its position from 1."""
        name, width = choice.strip().casefold(), self.cells.shape[1]
        if self.names and name in self.names:
            return self.names.index(name)
        if name.isdigit() and 1 <= int(name) <= width:
            return int(name) - 1
        known = self.names or [str(position + 1) for position in range(width)]
        raise ValueError(f"{self.path} has no column {choice!r}. {ro.hint(name, known)}")

    def matching(self, pattern: str) -> list[int]:
        """Return the columns whose names match."""
        return [i for i, name in enumerate(self.names or ()) if re.fullmatch(pattern, name)]

    @property
    def key(self) -> int:
        """The column of node ids: the one that is named so, or the first."""
        return next(iter(self.matching("(node|vertex)([ _-]?id)?") + self.matching("id")), 0)

    def text(self, column: int, what: str | None = None) -> pd.Series:
        """Return a column as text. If ``what`` names its content, no cell may be empty."""
        values = _as_text(self.cells[column]).str.strip()
        if what is not None and (empty := values == "").any():
            raise self.error(empty.idxmax(), f"the {what} is missing")
        if suffix(self.path) in (".parquet", ".pq", ".xlsx"):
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
        return (
            re.sub(
                r"[ _.-]*\d*[ _.-]*(id)?[ _.-]*(\d+|(?<=[ _.-])[ab])?$", "", self.names[column][:80]
            )
            if self.names
            else ""
        )

    def nodes(self, column: int, known: Sequence[Any]) -> pd.Series:
        """Return a column of ids. Where the graph's start with the column's kind, so do these."""
        ids, prefix, graph = (
            self.text(column, "node"),
            f"{self.kind(column)}:",
            pd.Index(known, dtype=str),
        )
        if self.kind(column) and graph.str.startswith(prefix).any() and not ids.isin(graph).any():
            return prefix + ids
        return ids

    def error(self, line: Any, problem: str) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {problem}.")


def suffix(path: File) -> str:
    """Return a file's type in lower case, looking through compression."""
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", Path(path).name.lower())).suffix


def read_bytes(path: File) -> bytes:
    """Return a file's content, which may be compressed."""
    try:
        with fsspec.filesystem("file").open(str(path), compression="infer") as file:
            return file.read()
    except (EOFError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}.") from None


def read_text(path: File) -> str:
    """Return a file's text, which may be compressed, in UTF-8, UTF-16 or Windows-1252."""
    encodings = ["utf_8", "utf_16", "cp1252"]
    found = charset_normalizer.from_bytes(read_bytes(path), cp_isolation=encodings, threshold=99)
    texts = {match.encoding: match for match in found}
    for encoding in encodings:
        for match in texts.values():
            if encoding in match.could_be_from_charset and "\0" not in str(match):
                text = unicodedata.normalize("NFC", str(match).lstrip("\ufeff"))
                return text.replace("\r\n", "\n").replace("\r", "\n")
    raise ValueError(f"{path} is not text. Save it as UTF-8, or give it its proper suffix.")


def read_lines(path: File) -> str:
    """Return a file's text with its comment lines emptied."""
    text = read_text(path)
    return _COMMENT.sub("", text) if "#" in text or "%" in text else text


def opened(path: File) -> File | Table:
    """Return a file's table, or its path if it holds arrays or JSON."""
    return path if suffix(path) in (".npy", ".npz", ".mat", ".json") else read_table(path)


def read_table(path: File) -> Table:
    """Read delimited text, Parquet or the first sheet of a workbook."""
    try:
        if suffix(path) in (".parquet", ".pq"):
            return _parquet(path)
        if suffix(path) == ".xlsx":
            cells = pd.read_excel(io.BytesIO(read_bytes(path)), header=None, **_AS_TEXT)
        else:
            cells = _delimited(read_lines(path))
    except (pd.errors.ParserError, csv.Error, BadZipFile) as error:
        raise ValueError(f"{path} cannot be read: {str(error).strip()}") from None
    return _trimmed(Table(path, cells.set_axis(cells.index + 1)))


_AS_TEXT: dict[str, Any] = {"dtype": str, "na_filter": False}


def _parquet(path: File) -> Table:
    try:
        frame = pd.read_parquet(io.BytesIO(read_bytes(path)))
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
    has_ids = frame.index.name is not None or frame.index.dtype.kind not in "iu"
    frame = frame.reset_index(drop=not has_ids)
    names = [str(name).strip().casefold() for name in frame.columns]
    return Table(path, frame.set_axis(range(len(names)), axis=1).set_axis(frame.index + 1), names)


def _delimited(text: str) -> pd.DataFrame:
    """The separator is the mark that most rows hold, and otherwise white space."""
    # A quoted cell may hold any mark, and several lines.
    lines = re.finditer(rf"(?:{_QUOTED}|.)+", text)
    masked = (re.sub(_QUOTED, "x", line[0]).strip(" ") for line in lines if line[0].strip())
    rows = list(islice(masked, _SAMPLE))
    counts = {mark: sum(mark in row for row in rows) for mark in "\t;,|"}
    mark = max(counts, key=counts.__getitem__) if 2 * max(counts.values()) > len(rows) else None
    # One spare column lets a row that is too long reach our own check, which names its line.
    width = max((len(row.split(mark)) for row in rows), default=0) + 1
    options = {"skipinitialspace": True, "skip_blank_lines": False, "index_col": False, **_AS_TEXT}
    source = io.BytesIO(text.encode() or b"\n")
    return pd.read_csv(source, sep=mark or r"\s+", names=range(width), **options)


def _trimmed(table: Table) -> Table:
    """Drop empty rows and columns, and the titles above the table."""
    filled = table.cells.ne("").to_numpy()
    rows, columns = filled.any(axis=1), filled.any(axis=0)
    if not rows.any():
        raise ValueError(f"{table.path} is empty.")
    cells, filled = table.cells.loc[rows, columns], filled[rows][:, columns]
    widths = filled.shape[1] - filled[:, ::-1].argmax(axis=1)
    tally = Counter(widths[:_SAMPLE][widths[:_SAMPLE] > 1][::-1].tolist() or [1])
    usual = tally.most_common(1)[0][0]
    start = int((widths == usual).argmax())
    # A title may have as many words as the table has columns.
    for row in range(start + 1, min(start + 4, len(cells))):
        if all(cell and _HEADING.fullmatch(cell.casefold()) for cell in cells.iloc[row, :2]):
            start = start if cells.iloc[:, 0].isin(cells.iloc[row, :2]).sum() > 1 else row
    # A header may name columns that most rows leave empty.
    headed = any(cell and _HEADING.fullmatch(cell.casefold()) for cell in cells.iloc[start, :2])
    for row in reversed(np.flatnonzero(widths[:start] > usual).tolist()):
        name = cells.iloc[row, 0]
        keyed = not headed and (_HEADING.fullmatch(name.casefold()) or _ID.fullmatch(name))
        if widths[row] >= widths[start] and (keyed or (widths[row + 1 :] == widths[row]).any()):
            start = row
    width, first = widths[start], cells.iloc[:, 0]
    ragged = widths > width
    if start:
        ids = pd.concat([cells.iloc[start:, column] for column in range(min(width, 2))])
        ragged[:start] = (
            first[:start].isin(ids) & first[:start].ne("") | first[:start].str.isdigit()
        )
    for row in np.flatnonzero(ragged).tolist():
        if not first.iloc[row].startswith(("#", "%")):
            problem = f"it has {widths[row]} cell(s) where the table has {width}"
            raise table.error(cells.index[row], f"{problem}. Mend it, or start it with '# '")
    if start:
        log.warning("%s: skipped %d line(s) above the table.", table.path, start)
    comments = first.str.startswith(("#", "%")).to_numpy() & (widths != width)
    cells = cells.iloc[:, :width][~comments & (np.arange(len(cells)) >= start)]
    return replace(table, cells=cells.set_axis(range(width), axis=1))


def _as_text(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "f" and (column.dropna() % 1 == 0).all():
        column = column.astype("Int64")
    return column.astype("string[pyarrow]").fillna("")


def _shape(cell: str) -> str:
    """Return a cell with its numbers masked, so that ``u17`` is like ``u4``."""
    return re.sub(r"[-+]?\d[\d.,]*(e[-+]?\d+)?", "0", cell.strip())
