"""Reads a vector for each node: features or embeddings."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from robustopt_io.content import File, read_unicode, suffix
from robustopt_io.graph import Matrix
from robustopt_io.readers import arrays
from robustopt_io.spelling import spelled_index
from robustopt_io.tables.cells import has_decimal_comma, numbers, plain_numbers, unpacked
from robustopt_io.tables.headers import headed
from robustopt_io.tables.keys import by_line, key_column, nodes, row_numbers
from robustopt_io.tables.table import Source, Table, opened


class Vectors(NamedTuple):
    """A file's rows, with their ids and the columns' names where it gives them."""

    ids: pd.Index | None
    matrix: Matrix
    names: pd.Index | None = None


def read_vectors(
    path: Source, *, columns: Sequence[str] | None = None, known: Sequence[Any] = ()
) -> Vectors:
    """Read a table, ``.npy``, ``.npz``, ``.mat``, or JSON that lists each node's feature ids.

    Args:
        path: The file, or a DataFrame. One of floats alone is indexed by node.
        columns: In a table, the column of ids, then any others to keep; by default, all.
        known: Ids from other files, which tell a header from data.
    """
    if isinstance(path, pd.DataFrame) and not columns and all(t.kind == "f" for t in path.dtypes):
        path = path.rename_axis(path.index.name or "node")
    if isinstance(path := opened(path), Table):
        return _from_table(path, columns, known)
    if suffix(path) == ".json":
        return _from_json(path)
    found = arrays.Arrays(path)
    matrix, ids = found.require(arrays.FEATURES, "vectors"), found.ids()
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise ValueError(f"{path} holds {matrix.dtype} {list(matrix.shape)}, not rows of numbers.")
    if ids is not None and len(ids) != matrix.shape[0]:
        raise ValueError(f"{path} has {len(ids)} ids for {matrix.shape[0]} rows.")
    matrix = sp.csr_array(matrix) if sp.issparse(matrix) else matrix
    with np.errstate(invalid="ignore"):
        broken = ~np.isfinite((matrix * 0).sum(axis=1))
    if broken.any():
        raise ValueError(f"{path}, row {broken.argmax()} (from 0): a value is NaN or infinite.")
    return Vectors(ids, matrix)


def keyed(
    table: Table, columns: Sequence[str] | None, known: Sequence[Any]
) -> tuple[Table, pd.Index, list[int]]:
    """Return a table without its header, the id of each row, and the other columns to keep."""
    table = headed(by_line(table, known, columns), 1, known, columns)
    chosen = [table.column(name) for name in columns or ()]
    key, *kept = chosen or [key_column(table, known, "--feature-columns")]
    unnamed = set(row_numbers(table)) - set(table.matching("x"))
    kept = list(dict.fromkeys(kept)) or [c for c in table.cells if c != key and c not in unnamed]
    if not kept or table.cells.empty:
        raise ValueError(
            f"{table.path} needs rows that hold an id and then values. Give --separator."
        )
    ids = nodes(table, key, known)
    if (again := ids.duplicated()).any():
        name = ids[again.idxmax()]
        raise table.error(again.idxmax(), f"{name!r} is also in line {(ids == name).idxmax()}")
    table, kept = unpacked(table, kept)
    return table, pd.Index(ids.array), kept


def _from_table(table: Table, columns: Sequence[str] | None, known: Sequence[Any]) -> Vectors:
    table, ids, kept = keyed(table, columns, known)
    comma, remedy = (
        has_decimal_comma(table, kept),
        "Mend it, or list the others in --embedding-columns",
    )
    plain = plain_numbers(table, [] if comma else kept).reindex(columns=kept)
    matrix = plain.to_numpy(float, copy=True)
    for place in np.flatnonzero(np.isnan(matrix).any(axis=0)):
        matrix[:, place] = numbers(table, kept[place], comma, remedy)
    return Vectors(ids, matrix, None if table.names is None else pd.Index(table.names)[kept])


def _from_json(path: File) -> Vectors:
    try:
        pairs = json.loads(read_unicode(path), object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: {error.msg}; it is not JSON.") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to list feature ids.") from None
    if not isinstance(pairs, tuple) or not pairs:
        raise ValueError(f'{path} must map each node to its feature ids, as in {{"a": [0, 5]}}.')
    for node, items in pairs:
        if not isinstance(items, list) or any(type(item) not in (int, str) for item in items):
            raise ValueError(
                f"{path}, node {node!r}: feature ids are a list of integers or text. "
                "Give real values as a table or as .npy."
            )
    ids = spelled_index([node for node, _ in pairs])
    if ids.has_duplicates:
        raise ValueError(f"{path} lists node {ids[ids.duplicated()][0]!r} twice.")
    items = pd.Series([str(item) for _, items in pairs for item in items], dtype=str)
    columns, names = pd.factorize(items, sort=True)
    rows = np.arange(len(ids)).repeat([len(items) for _, items in pairs])
    matrix = sp.csr_array((np.ones(len(rows), bool), (rows, columns)), (len(ids), len(names)))
    return Vectors(ids, matrix.astype(np.float32), names)
