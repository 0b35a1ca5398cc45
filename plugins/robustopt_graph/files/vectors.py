"""Reads a vector for each node: features or embeddings."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from robustopt_graph.files import arrays
from robustopt_graph.files.tables import File, Table, read_table, read_text, suffix
from robustopt_graph.graph import Matrix


class Vectors(NamedTuple):
    """A file's rows, with their ids and the columns' names where it gives them."""

    ids: pd.Index | None
    matrix: Matrix
    names: pd.Index | None = None


def read_vectors(
    path: File | Table, *, columns: Sequence[str] | None = None, known: Sequence[Any] = ()
) -> Vectors:
    """Read a table, ``.npy``, ``.npz``, ``.mat``, or JSON that lists each node's feature ids.

    Args:
        path: The file.
        columns: In a table, the column of ids, then any others to keep; by default, all.
        known: Ids from other files, which tell a header from data.
    """
    if isinstance(path, Table):
        return _from_table(path, columns, known)
    if suffix(path) == ".json":
        return _from_json(path)
    if suffix(path) not in arrays.SUFFIXES:
        return _from_table(read_table(path), columns, known)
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


def _from_table(table: Table, columns: Sequence[str] | None, known: Sequence[Any]) -> Vectors:
    table = table.headed(1, known, named=not all(map(str.isdigit, columns or ())))
    key, *kept = [table.column(name) for name in columns] if columns else [table.key]
    kept = kept or [c for c in table.cells.columns if c != key and c not in table.matching("")]
    if not kept or table.cells.empty:
        raise ValueError(f"{table.path} needs rows that hold an id and then numbers.")
    ids = table.text(key, "node")
    if (again := ids.duplicated()).any():
        name = ids[again.idxmax()]
        raise table.error(again.idxmax(), f"{name!r} is also in line {(ids == name).idxmax()}")
    top = table.cells[kept].iloc[:200].to_numpy(str)
    decimal_comma = bool((np.char.find(top, ",") >= 0).any())
    matrix = np.stack([_numbers(table, column, decimal_comma) for column in kept], axis=1)
    names = None if table.names is None else pd.Index(table.names)[kept]
    return Vectors(pd.Index(ids.array), matrix, names)


def _numbers(table: Table, column: int, decimal_comma: bool) -> np.ndarray:
    cells = table.cells[column]
    if cells.dtype.kind in "biuf":
        values = cells.to_numpy(np.float64, na_value=np.nan)
    else:
        text = table.text(column).str.lower().replace({"true": "1", "false": "0"})
        commas = text[text.str.contains(",", regex=False)]
        if len(commas) and commas.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all():
            problem = f"the comma in {commas.iloc[0]!r} may mark decimals or thousands"
            raise table.error(commas.index[0], f"{problem}. Write it with a point, or with neither")
        if decimal_comma and (grouped := text.str.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}")).any():
            problem = f"the point in {text[grouped].iloc[0]!r} may mark thousands, as other cells"
            raise table.error(grouped.idxmax(), f"{problem} have commas. Use one decimal mark")
        text = text.str.replace(",", ".", regex=False)
        plain = text.str.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
        values = (
            text.where(plain, "nan").astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        )
    if not (fits := np.abs(values) <= np.finfo(np.float32).max).all():
        cell, name = cells.iloc[fits.argmin()], table.names[column] if table.names else column + 1
        problem = f"{cell!r} is not a finite number" if cell != "" else "the value is missing"
        remedy = "" if fits.any() else ". To leave it out, list the others in --feature-columns"
        raise table.error(cells.index[fits.argmin()], f"in column {name!r}, {problem}{remedy}")
    return values


def _from_json(path: File) -> Vectors:
    try:
        pairs = json.loads(read_text(path), object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: {error.msg}; it is not JSON.") from None
    if not isinstance(pairs, tuple) or not pairs:
        raise ValueError(f'{path} must map each node to its feature ids, as in {{"a": [0, 5]}}.')
    for node, items in pairs:
        if not isinstance(items, list) or any(type(item) not in (int, str) for item in items):
            raise ValueError(
                f"{path}, node {node!r}: feature ids are a list of integers or text. "
                "Give real values as a table or as .npy."
            )
    ids = pd.Index([node for node, _ in pairs], dtype=str)
    if ids.has_duplicates:
        raise ValueError(f"{path} lists node {ids[ids.duplicated()][0]!r} twice.")
    items = pd.Series([str(item) for _, items in pairs for item in items], dtype=str)
    columns, names = pd.factorize(items, sort=True)
    rows = np.arange(len(ids)).repeat([len(items) for _, items in pairs])
    matrix = sp.csr_array((np.ones(len(rows), bool), (rows, columns)), (len(ids), len(names)))
    return Vectors(ids, matrix.astype(np.float32), names)
