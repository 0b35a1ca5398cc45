"""Tells a header, and other rows that hold no node, from a table's data."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from robustopt_io.content import suffix
from robustopt_io.layout import stated
from robustopt_io.spelling import among, as_text, spelled
from robustopt_io.tables.delimited import SAMPLE
from robustopt_io.tables.names import is_heading, name_of
from robustopt_io.tables.table import Table

_TOTAL = r"(grand |sub)?totals?:?|sum|summe|gesamt|average|mean|\(\d+ rows?\)"
_WIDEST = 20
"""The columns from which a row is judged."""


def headed(
    table: Table, keys: int, known: Sequence[Any] = (), chosen: Sequence[str] | None = None
) -> Table:
    """Return the table with its header, if it has one, as its names. A doubt is an error.

    Args:
        table: The table.
        keys: How many columns hold ids; without a header, they come first.
        known: Ids from other files.
        chosen: The columns that the user chose. A name among them means that there is a header.
    """
    if table.names is not None:
        return table
    first, body = as_text(table.cells.iloc[0]).tolist(), table.cells.iloc[1:]
    found = stated(table.path).header
    if found is None:
        named = not all(name.strip().isdigit() for name in chosen or ())
        found = named or _is_header(first, replace(table, cells=body), keys, known)
    if found is None:
        name = Path(table.path).name
        raise table.error(
            table.cells.index[0],
            f"{[cell[:40] for cell in first[:4]]} may be a header or data. Give --header "
            f"{name}=yes or --header {name}=no",
        )
    if not found:
        return table
    # Files that were joined end to end repeat their header.
    again = body[body[0] == table.cells.iloc[0, 0]]
    lines = again.index[(again.to_numpy() == table.cells.iloc[0].to_numpy()).all(axis=1)]
    if len(lines) and stated(table.path).header is not None:
        body = body.drop(lines)
    elif len(lines):
        raise table.error(lines[0], "it repeats the header. Delete it, or give --header yes")
    return replace(table, cells=body, names=list(map(name_of, first)))


def refuse_strays(table: Table, columns: Sequence[pd.Series], known: Sequence[Any]) -> None:
    """Refuse a second row of the header, or a row of totals, given the columns of ids.

    Long ids that a spreadsheet has rounded are refused too, as several may have become one.
    """
    for column in columns:
        if (cut := column.iloc[:SAMPLE].str.fullmatch(r"\d[.,]\d{1,5}E\+[1-9]\d")).any():
            problem = f"a spreadsheet has rounded the id {column[cut.idxmax()]!r}"
            raise table.error(cut.idxmax(), f"{problem}. Export the column as text")
    if len(table.cells) < 3 or table.typed:
        return
    for row in 0, -1:
        cells, line = [column.iloc[row] for column in columns], table.cells.index[row]
        if row == 0:
            shapes = [_shapes(column.iloc[1:]) for column in columns]
            odd = len(table.cells) > 3 and all(map(_breaks, cells, shapes))
            odd |= table.names is not None and all(map(is_heading, cells)) and "0" in shapes[0]
            # A header has no real numbers beside its first cell.
            reals = as_text(table.cells.iloc[0, 1:_WIDEST]).str.fullmatch(r"-?\d+\.\d+(e-?\d+)?")
            odd &= stated(table.path).header is None and not reals.any()
            problem = (
                "looks like a second row of the header. Delete one, or give the line of the "
                f"header's last row, as in --header {Path(table.path).name}={line}"
            )
        else:
            cells = [cell for cell in cells if re.fullmatch(_TOTAL, cell.casefold())]
            odd = bool(cells)
            problem = "looks like a row of totals. Delete it or, if it is a node's, move it up"
        once = odd and sum(among(column, cells).sum() for column in columns) == len(cells)
        if once and not among(cells, known).any():
            raise table.error(line, f"{cells[0][:40]!r} {problem}")


def _is_header(first: list[str], body: Table, keys: int, known: Sequence[Any]) -> bool | None:
    """Weigh the evidence, the strongest first. None means that nothing decides."""
    top = replace(body, cells=body.cells.iloc[:SAMPLE])
    below = [top.text(column) for column in top.cells.columns[:_WIDEST]]
    if len(first) > 1 and len(body.cells) and first == [str(n) for n in range(len(first))]:
        return _is_pandas_header(body, below, keys, known)
    headings = [is_heading(cell) for cell in first[:_WIDEST]]
    if not first[0] and keys < len(first):
        return True
    ends = map(body.text, body.cells.columns[:keys] if keys > 1 else ())
    recurs = any(among(end, first[:keys]).any() for end in ends)
    shapes = [_shapes(column) for column in below]
    alike = [bool(c) and _shape(c) in {"0", *s} for c, s in zip(first, shapes, strict=False)]
    # `user1,user2` heads a table of numbers, and is an edge above `user2,user3`.
    if len(first) > 1 and all(headings[:2]) and not (alike[0] and "0" in _shape(first[0])):
        return None if recurs else True
    if recurs or among(first[:keys], known).any():
        return False
    if any(headings[:2]) and not (alike[0] or (keys > 1 and alike[1])):
        return True
    if any(alike[:3]):
        return False
    if any(headings) or any(map(_breaks, first, shapes)):
        return True
    if len(first) > 1 and all(len(c) == 1 for c in first[:2]) and (below[0].str.len() > 1).any():
        return True
    # Neither a node of the graph, nor one of the categories that repeat below it.
    if keys == 1 and len(known) and any(column.duplicated().any() for column in below[1:]):
        return True
    return None if len(body.cells) else False


def _is_pandas_header(
    body: Table, below: list[pd.Series], keys: int, known: Sequence[Any]
) -> bool | None:
    """``0,1`` is what pandas calls unnamed columns, and also the commonest first edge."""
    whole = [spelled(column).str.fullmatch(r"-?\d+").any() for column in below]
    starts, ends = (spelled(body.cells[column]) for column in (0, 1))
    if not all(whole):
        return True
    if keys == 1 and ((starts == "0").any() or (len(known) and not among(["0"], known).any())):
        return True
    if suffix(body.path) not in (".csv", ".tsv", ".xlsx"):
        recurs = any(among(end, ["0", "1"]).any() for end in (starts, ends))
        return False if keys == 1 or recurs or among(["0", "1"], known).any() else None
    if keys == 1:
        follows = starts.iloc[0] == "1" and (len(known) or len(below) < 4)
        return False if follows or len(starts) + 1 == len(known) else None
    if ((starts == "0") & (ends == "1")).any() and len(below) == 2:
        return True
    mirrored = ((starts == "1") & (ends == "0")).any()
    # The next row carries on a sorted list that starts with this edge.
    return False if mirrored or (starts.iloc[0] in ("0", "1") and ends.iloc[0] == "2") else None


def _shape(cell: str) -> str:
    """Return a cell with its numbers masked, so that ``u17`` is like ``u4``."""
    return re.sub(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?", "0", cell[:200])


def _shapes(column: pd.Series) -> set[str]:
    return {_shape(cell) for cell in column.iloc[:SAMPLE].tolist() if cell}


def _breaks(cell: str, shapes: set[str]) -> bool:
    """Does a cell break the pattern of a column in which every cell has a number?"""
    patterned = bool(shapes) and all("0" in shape for shape in shapes)
    return patterned and _shape(cell) not in shapes and (shapes == {"0"} or "0" not in _shape(cell))
