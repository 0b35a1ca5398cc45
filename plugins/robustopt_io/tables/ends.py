"""Finds the two columns of an edge table that hold the ends."""

from dataclasses import replace
from itertools import combinations

import pandas as pd

from robustopt_io.spelling import spelled
from robustopt_io.tables import names
from robustopt_io.tables.keys import row_numbers
from robustopt_io.tables.table import Table
from robustopt_io.tables.trimming import is_counter

_ROWS, _COLUMNS = 5000, 12
_MEASURE = r"-?\d*[.,]\d+|\d{4}-\d\d-\d\d.*"


def end_columns(table: Table, taken: list[int]) -> list[int]:
    """Return the ends by their names, or else by their values. ``taken`` holds the weights."""
    named = [table.matching(names.SOURCE), table.matching(names.TARGET)]
    for side in named:
        side[:] = [c for c in side if table.title(c) in _PLAIN] or side
    plain = all(len(side) == 1 for side in named)
    # `start` and `end` may as well be times, beside two columns of ids.
    timed = plain and table.title(named[0][0]) == "start" and table.cells.shape[1] > 3
    if plain and not timed:
        return [side[0] for side in named]
    left = list(table.cells.columns)
    if len(left) == 2 and (weights := table.matching(names.WEIGHT)):
        raise ValueError(
            f"{table.path} has one column of nodes beside {table.title(weights[0])!r}, where an "
            "edge needs two. If both hold nodes, give --edge-columns 1,2."
        )
    if len(left) == 2:
        return left
    _refuse_matrix(table)
    top = replace(table, cells=table.cells.iloc[:_ROWS])
    ids = {column: spelled(top.text(column)) for column in left[:_COLUMNS]}
    measures = [c for c, cells in ids.items() if cells.str.fullmatch(_MEASURE).any()]
    left = list(ids)
    own = [c for c in table.matching("(edge[ _.-]?)?id") if c in ids and ids[c].is_unique]
    for others in taken, row_numbers(table), table.matching(names.MEASURE), measures, own:
        left = rest if len(rest := [c for c in left if c not in others]) >= 2 else left
    likely = [c for c in table.matching(names.ID) if c in left]
    left = likely if len(likely) >= 2 else left
    if len(left) == 2:
        return left
    # The ends share their values, unless they are of two kinds.
    values = {column: set(ids[column].tolist()) for column in left}
    shared = {
        (a, b): len(values[a] & values[b]) / max(len(values[a] | values[b]), 1)
        for a, b in combinations(left, 2)
    }
    first, best = (left[0], left[1]), max(shared, key=shared.__getitem__)
    counted = is_counter(ids[left[0]]) and shared[left[1], left[2]] >= max(shared[first], 0.1)
    doubtful = counted or (shared[best] > 0.3 and shared[best] > 2 * shared[first])
    if (doubtful and len(top.cells) >= 4) or len(likely) > 2:
        raise ValueError(
            f"{table.path} has {table.cells.shape[1]} columns. Say which "
            f"two hold an edge's ends, as in --edge-columns {left[1] + 1},{left[2] + 1}."
        )
    return list(first)


_PLAIN = "source", "target", "from", "to", "src", "dst"


def _refuse_matrix(table: Table) -> None:
    rows, columns = table.cells.shape
    if table.names and columns == rows + 1 and rows > 2:
        square = table.text(0).str.casefold().tolist() == table.names[1:]
    elif square := columns in (rows, rows + 1) and columns > 3:
        square = (pd.to_numeric(table.text(0), errors="coerce") == 0).mean() >= 0.25
        square &= bool((pd.to_numeric(table.text(columns - 1), errors="coerce") == 0).any())
    if square:
        raise ValueError(
            f"{table.path} looks like an adjacency matrix, which is read from .npy, .npz or .mat. "
            "If its rows are edges, give --edge-columns."
        )
