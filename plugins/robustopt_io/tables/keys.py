"""Finds a table's column of nodes: the one whose values are the graph's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from robustopt_io.layout import stated
from robustopt_io.spelling import among, spelled
from robustopt_io.tables import names
from robustopt_io.tables.headers import refuse_strays
from robustopt_io.tables.table import Table
from robustopt_io.tables.trimming import is_counter

_ROWS, _COLUMNS = 5000, 30
"""How much of a table is compared with the graph, apart from the columns named like ids."""


def nodes(table: Table, column: int, known: Sequence[Any]) -> pd.Series:
    """Return a column of ids, spelled as the graph's are."""
    graph = pd.Index(known, dtype=str)
    refuse_strays(table, [table.text(column, "node")], known)
    return _ids(table, column, graph)


def by_line(table: Table, known: Sequence[Any], columns: Sequence[str] | None) -> Table:
    """Add a column of ids to a table of numbers that has none, and a row for each node 0, 1, ..."""
    cells, graph = table.cells, pd.Index(known, dtype=str)
    if table.names is not None or columns or stated(table.path).header or len(cells) != len(graph):
        return table
    ids, top = pd.RangeIndex(len(cells)).astype(str), cells.iloc[:_ROWS, :_COLUMNS]
    if top.iloc[:2].apply(pd.to_numeric, errors="coerce").isna().any(axis=None):
        return table
    hits = (among(spelled(top[column]).unique(), graph).sum() for column in top)
    if not among(ids, graph).all() or (cells.shape[1] > 1 and 2 * max(hits) >= len(top)):
        return table
    if cells.shape[1] > 1 and top.iloc[0].tolist() == list(map(str, top.columns)):
        return table  # That is pandas' header, so a row is missing.
    cells = pd.concat([pd.Series(ids, cells.index), cells], axis=1, ignore_index=True)
    return Table(table.path, cells, ["node", *(str(n + 1) for n in cells.columns[1:])])


def row_numbers(table: Table) -> list[int]:
    """Return the columns in which a program wrote its index."""
    counters = [c for c in table.matching("index|x|row") if c < 2 and is_counter(table.cells[c])]
    return table.matching(names.ROW_NUMBERS) + [c for c in counters if len(table.cells) > 3]


def key_column(table: Table, known: Sequence[Any], option: str, taken: Sequence[int] = ()) -> int:
    """Return the column of nodes, or refuse a table in which two could be.

    Args:
        table: A table whose header is settled.
        known: The graph's ids. Without them, the columns' names decide.
        option: What the user can name the column with.
        taken: Columns that hold something else.
    """
    top, graph = replace(table, cells=table.cells.iloc[:_ROWS]), pd.Index(known, dtype=str)
    every, index = list(table.cells.columns), row_numbers(table)
    named = table.matching(names.ID)[:_COLUMNS]
    barred = {*taken, *table.matching(names.LABEL)}
    near = {*every[:_COLUMNS], every[-1], *named} - barred or {0}
    ids = {column: _ids(top, column, graph) for column in sorted(near)}
    hits = {column: among(found.unique(), graph).sum() for column, found in ids.items()}
    fit = [c for c in ids if hits[c] and 2 * hits[c] >= min(ids[c].nunique(), len(graph))]
    distinct = [c for c in ids if ids[c].nunique() >= 0.9 * len(top.cells)]

    def only(columns: list[int]) -> int:
        best, *rest = sorted(columns, key=lambda column: -hits[column])
        for other in rest:
            if hits[other] == hits[best] and not ids[other].equals(ids[best]):
                raise _doubt(table, best, other, option)
        return best

    if certain := [c for c in table.matching(names.NODE) if c in fit]:
        return only(certain)
    if likely := [c for c in named if c in fit and c in distinct]:
        return only(likely)
    first, usual = min(ids), [*table.matching(names.NODE), *table.matching("_?id")]
    if repeated := [c for c in usual if c in fit]:
        return repeated[0]
    # The only column beside the ids holds the values, whatever they look like.
    rivals = [c for c in fit if c in distinct and c != first and c not in index]
    rivals = [] if first in fit and len(every) == 2 and "example" not in option else rivals
    if first in index:
        if spare := [c for c in named if c in distinct]:
            if not len(graph) or first not in fit or usual:
                return rivals[0] if len(rivals) == 1 else (usual or spare)[0]
            raise _doubt(table, first, spare[0], option)
        if first in fit and (close := [c for c in rivals if not ids[c].equals(ids[first])]):
            best = only([first, *close])
            if best == first and hits[first] - max(hits[c] for c in close) <= 1:
                raise _doubt(table, first, close[0], option)
            return best
    if first in fit and (first in distinct or not rivals):
        better = [c for c in rivals if hits[c] > hits[first]]
        ample = len(top.cells) >= 10
        tied = [c for c in rivals if hits[c] == hits[first] and not ids[c].equals(ids[first])]
        if ample and (better or (tied and is_counter(ids[first]))):
            raise _doubt(table, first, (better or tied)[0], option)
        return first
    if others := rivals or [c for c in index if c in fit and not usual]:
        return only(others)
    return (usual or [first])[0]


def _ids(table: Table, column: int, graph: pd.Index) -> pd.Series:
    """Where the graph's ids start with the column's kind, so do these."""
    ids, prefix = spelled(table.text(column), graph), f"{table.kind(column)}:"
    if table.kind(column) and graph.str.startswith(prefix).any() and not among(ids, graph).any():
        return prefix + ids
    return ids


def _doubt(table: Table, one: int, other: int, option: str) -> ValueError:
    a, b = (f"{c + 1} ({table.title(c)[:40] or 'unnamed'})" for c in sorted([one, other]))
    return ValueError(
        f"{table.path}: either of the columns {a} and {b} may hold the nodes. Name the one that "
        f"does in {option}."
    )
