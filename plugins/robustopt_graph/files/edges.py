"""Reads edge lists, adjacency lists and adjacency matrices."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from robustopt_graph.files import arrays
from robustopt_graph.files.tables import File, Table, read_lines, read_table, suffix

log = logging.getLogger(__name__)


def read_edges(
    path: File, columns: Sequence[str] | None, form: str | None, known: Sequence[Any]
) -> tuple[np.ndarray, pd.Index]:
    """Return ``[2, edges]`` positions and the ids, which are text, in order of appearance."""
    if suffix(path) in arrays.SUFFIXES:
        edges, ids = _from_arrays(arrays.Arrays(path))
    elif form == "adjlist" or (form is None and suffix(path) in (".adjlist", ".adj")):
        edges, ids = _from_lists(path)
    else:
        edges, ids = _from_table(read_table(path), columns, known)
    if not edges.size:
        raise ValueError(f"{path} holds no edges.")
    loops = edges[0] == edges[1]
    pairs = np.sort(edges.min(0).astype(np.int64) * len(ids) + edges.max(0))
    low, high = np.divmod(pairs[1:], len(ids))
    repeats = ((pairs[1:] == pairs[:-1]) & (low != high)).sum()
    if repeats or loops.any():
        message = "%s: ignored %d duplicate edge(s), in either direction, and %d self-loop(s)."
        log.warning(message, path, repeats, loops.sum())
    if (twins := ids.str.lower().duplicated()).any():
        message = "%s: %d id(s), such as %r, differ from another only in case, and count apart."
        log.warning(message, path, twins.sum(), ids[twins][0])
    return edges, ids


def _from_table(
    table: Table, columns: Sequence[str] | None, known: Sequence[Any]
) -> tuple[np.ndarray, pd.Index]:
    if table.cells.shape[1] < 2:
        raise ValueError(f"{table.path} has one column, where an edge needs two.")
    table = table.headed(2, known, named=not all(map(str.isdigit, columns or ())))
    ends = [table.column(name) for name in columns] if columns else _ends(table)
    if len(set(ends)) != 2:
        raise ValueError(f"Name two columns for the edges, not {list(columns or ())}.")
    if table.cells.shape[1] > 2 and not columns:
        message = "%s: the edges are columns %d and %d; the others are ignored."
        log.warning(message, table.path, *(end + 1 for end in ends))
    names = pd.concat([table.text(end, "node") for end in ends]).sort_index(kind="stable")
    codes, ids = pd.factorize(names)
    return codes.reshape(-1, 2).T, ids


def _ends(table: Table) -> list[int]:
    named = [table.matching(f"({w})[ _-]?(node)?[ _-]?(id)?") for w in _ENDS]
    if all(len(found) == 1 for found in named):
        return [found[0] for found in named]
    # pandas and R write an unnamed column of row numbers first.
    return [1, 2] if table.names and not table.names[0] and len(table.names) > 2 else [0, 1]


_ENDS = "source|src|from", "target|dst|dest|destination|to"


def _from_lists(path: File) -> tuple[np.ndarray, pd.Index]:
    rows = [re.findall(r"[^\s,;]+", line) for line in read_lines(path).split("\n")]
    rows = [[row[0].removesuffix(":"), *row[1:]] for row in rows if row]
    codes, ids = pd.factorize(pd.Series([name for row in rows for name in row], dtype=str))
    sizes = np.array([len(row) for row in rows], int)
    starts = sizes.cumsum() - sizes
    return np.stack([codes[starts].repeat(sizes - 1), np.delete(codes, starts)]), ids


def _from_arrays(found: arrays.Arrays) -> tuple[np.ndarray, pd.Index]:
    array = found.require(arrays.EDGES, "edges")
    if array.ndim == 2 and (sp.issparse(array) or 2 < array.shape[0] == array.shape[1]):
        if array.shape[0] != array.shape[1]:
            raise ValueError(f"{found.path}: the adjacency matrix {array.shape} is not square.")
        links = sp.csr_array(array) != 0
        edges, count = np.stack(sp.triu(links + links.T).nonzero()), array.shape[0]
    elif array.ndim == 2 and 2 in array.shape and array.dtype.kind in "iuU":
        edges = array if len(array) == 2 else array.T
        if found.ids() is None or edges.dtype.kind == "U":
            codes, names = pd.factorize(edges.ravel())
            return codes.reshape(2, -1), pd.Index(names).astype(str)
        count = edges.max(initial=0) + 1
    else:
        raise ValueError(
            f"{found.path}: edges are pairs of integers or a square matrix, not {array.dtype} of "
            f"shape {list(array.shape)}."
        )
    ids = found.ids()
    if ids is not None and (len(ids) < count or edges.min(initial=0) < 0):
        raise ValueError(f"{found.path} has {len(ids)} ids, and edges that lie outside them.")
    return edges, pd.RangeIndex(count).astype(str) if ids is None else ids
