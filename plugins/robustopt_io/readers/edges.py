"""Reads edge lists, adjacency lists and adjacency matrices."""

import logging
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp

from robustopt_io.content import File, suffix
from robustopt_io.readers import arrays, networkx_text
from robustopt_io.spelling import spelled, spelled_index
from robustopt_io.tables import names
from robustopt_io.tables.cells import has_decimal_comma, numbers
from robustopt_io.tables.delimited import read_lines
from robustopt_io.tables.ends import end_columns
from robustopt_io.tables.headers import headed, refuse_strays
from robustopt_io.tables.kinds import end_names
from robustopt_io.tables.table import PACKED, Table, from_frame, read_table

log = logging.getLogger(__name__)

Edges: TypeAlias = tuple[np.ndarray, pd.Index, np.ndarray | None, np.ndarray | None]

_REMEDY = "Mend it, or give --edge-weights none"


def read_edges(
    source: File | pd.DataFrame,
    columns: Sequence[str] | None,
    form: str | None,
    known: Sequence[Any],
    weight: str | None,
    node_kinds: str | None,
) -> Edges:
    """Return ``[2, edges]`` positions, the ids as text, any weights, and any kinds of the nodes."""
    if node_kinds not in (None, "one", "two"):
        raise ValueError(f"node_kinds is 'one' or 'two', not {node_kinds!r}.")
    weight = None if weight is None else weight.strip().casefold()
    path = "The DataFrame of edges" if isinstance(source, pd.DataFrame) else source
    packed = suffix(path) in arrays.SUFFIXES
    lists = form == "adjlist" or (form is None and suffix(path) in (".adjlist", ".adj"))
    if node_kinds == "two" and (packed or lists):
        raise ValueError(f"{path} is no table, and --node-kinds two needs one.")
    kinds = None
    if packed:
        edges, ids, weights = _from_arrays(arrays.Arrays(path), weight)
    elif lists:
        if weight not in (None, "none"):
            raise ValueError(f"{path} is an adjacency list, which holds no --edge-weights.")
        (edges, ids), weights = networkx_text.adjacency_lists(read_lines(path), path), None
    else:
        table = _table(source, path, weight)
        edges, ids, weights, kinds = _from_table(table, columns, known, weight, node_kinds)
    if not edges.size:
        raise ValueError(f"{path} holds no edges.")
    loops = edges[0] == edges[1]
    pairs = np.sort((edges[0].astype(np.int64) * len(ids) + edges[1])[~loops])
    repeats = (pairs[1:] == pairs[:-1]).sum()
    if weights is not None and repeats:
        log.warning("%s: %d edge(s) are listed again, and their weights add up.", path, repeats)
        repeats = 0
    if repeats or loops.any():
        message = "%s: ignored %d duplicate edge(s) and %d self-loop(s)."
        log.warning(message, path, repeats, loops.sum())
    if (twins := ids.str.lower().duplicated()).any():
        message = "%s: %d id(s), such as %r, differ from another only in case, and count apart."
        log.warning(message, path, twins.sum(), ids[twins][0])
    return edges, ids, weights, kinds


def _table(source: File | pd.DataFrame, path: File, weight: str | None) -> Table:
    if isinstance(source, pd.DataFrame):
        return from_frame(source.reset_index(drop=not any(source.index.names)), path)
    text = None if suffix(path) in PACKED else read_lines(path)
    if text and networkx_text.has_attributes(text):
        return networkx_text.attributed(text, path, weight)
    return read_table(path, text)


def _from_table(
    table: Table,
    columns: Sequence[str] | None,
    known: Sequence[Any],
    weight: str | None,
    node_kinds: str | None,
) -> Edges:
    if table.cells.shape[1] < 2:
        raise ValueError(f"{table.path} has one column, where an edge needs two. Give --separator.")
    chosen = [*(columns or ()), *([] if weight in (None, "none") else [str(weight)])]
    table = headed(table, 2, known, chosen)
    taken = [] if weight in (None, "none") else [table.column(str(weight))]
    ends = [table.column(name) for name in columns] if columns else end_columns(table, taken)
    if len(set(ends)) != 2:
        raise ValueError(f"Name two columns for the edges, not {list(columns or ())}.")
    both = [table.text(end, "node") for end in ends]
    networkx_text.refuse_fragments(both[0], table.path)
    refuse_strays(table, both, known)
    weights = _weights(table, ends, weight)
    if table.cells.shape[1] > 2 + (weights is not None) and not columns:
        message = "%s: the edges are columns %d and %d; the others are ignored"
        if weights is not None:
            message += ", but for the weights"
        elif weight is None:
            message += ". If one holds weights, name it in --edge-weights"
        log.warning(f"{message}.", table.path, *(end + 1 for end in ends))
    whole, rows = spelled(pd.concat(both, ignore_index=True)), table.cells.index
    both = [whole.iloc[: len(rows)].set_axis(rows), whole.iloc[len(rows) :].set_axis(rows)]
    both, are_two = end_names(table, ends, both, node_kinds)
    codes, ids = pd.factorize(pd.concat(both).sort_index(kind="stable"))
    gaps = ids.isin(["NA", "NaN", "nan", "NULL", "None", "\\N"])
    if gaps.any() and len(ids) > 10 and ids[~gaps].str.isdigit().all():
        line = rows[gaps[codes].argmax() // 2]
        raise table.error(
            line, f"among numbers, {ids[gaps][0]!r} is a missing node. Delete the row"
        )
    kinds = np.isin(np.arange(len(ids)), codes[1::2]).astype(np.int8) if are_two else None
    return codes.reshape(-1, 2).T, ids, weights, kinds


def _weights(table: Table, ends: list[int], choice: str | None) -> np.ndarray | None:
    """Only its name makes a column the weights: a time or a rating looks just the same."""
    if choice is None:
        found = [c for c in table.matching(names.WEIGHT) if c not in ends]
    else:
        found = [] if choice == "none" else [table.column(choice)]
    if not found:
        return None
    if len(found) > 1 or found[0] in ends:
        raise ValueError(f"{table.path}: name one column in --edge-weights, apart from the ends.")
    return numbers(table, found[0], has_decimal_comma(table, found), _REMEDY)


def _from_arrays(found: arrays.Arrays, weight: str | None) -> tuple[Any, pd.Index, Any]:
    array = found.require(arrays.EDGES, "edges")
    if not sp.issparse(array) and array.dtype.kind == "f" and array.ndim == 2 and 2 in array.shape:
        # MATLAB holds every number as a double.
        with np.errstate(invalid="ignore"):
            array = whole if ((whole := array.astype(np.int64)) == array).all() else array
    if array.ndim == 2 and (sp.issparse(array) or 2 < array.shape[0] == array.shape[1]):
        if array.shape[0] != array.shape[1]:
            raise ValueError(f"{found.path}: the adjacency matrix {array.shape} is not square.")
        if weight not in (None, "none"):
            raise ValueError(f"{found.path} holds a matrix, whose values are its --edge-weights.")
        links = sp.csr_array(array)
        links = links != 0 if weight else links.astype(float)
        _checked(found.path, links.data, links.nnz)
        links = links.tocoo()
        edges, count, weights = np.stack([links.row, links.col]), array.shape[0], links.data
    elif array.ndim == 2 and 2 in array.shape and array.dtype.kind in "iuU":
        edges = array if len(array) == 2 else array.T
        weights = None if weight == "none" else found.get([weight] if weight else arrays.WEIGHTS)
        if weights is not None:
            weights = _checked(found.path, weights.ravel(), edges.shape[1])
        elif weight not in (None, "none"):
            raise ValueError(f"{found.path} has no array {weight!r} for --edge-weights.")
        if found.ids() is None or edges.dtype.kind == "U":
            codes, spellings = pd.factorize(edges.ravel())
            merged, unique = pd.factorize(spelled_index(spellings))
            return merged[codes].reshape(2, -1), unique, weights
        count = edges.max(initial=0) + 1
    else:
        raise ValueError(
            f"{found.path}: edges are pairs of integers or a square matrix, not {array.dtype} of "
            f"shape {list(array.shape)}."
        )
    ids = found.ids()
    if ids is not None and (len(ids) < count or edges.min(initial=0) < 0):
        raise ValueError(f"{found.path} has {len(ids)} ids, and edges that lie outside them.")
    return edges, pd.RangeIndex(count).astype(str) if ids is None else ids, weights


def _checked(path: File, weights: np.ndarray, edges: int) -> np.ndarray:
    if len(weights) != edges or weights.dtype.kind not in "biuf":
        raise ValueError(f"{path} needs a number for each of {edges} edges' weights. {_REMEDY}.")
    if not (fits := np.isfinite(weights)).all():
        raise ValueError(f"{path}: the weight {weights[~fits][0]} is not finite. {_REMEDY}.")
    return weights
