"""Joins the files of edges, features and labels into one graph, by their ids."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from robustopt_graph.files import arrays
from robustopt_graph.files.edges import read_edges
from robustopt_graph.files.labels import read_labels
from robustopt_graph.files.tables import File, Table, read_table, suffix
from robustopt_graph.files.vectors import read_vectors
from robustopt_graph.graph import Graph, Matrix

log = logging.getLogger(__name__)


def read_graph(
    edges: File,
    features: File | None = None,
    labels: File | None = None,
    *,
    edge_columns: Sequence[str] | None = None,
    edge_format: str | None = None,
    feature_columns: Sequence[str] | None = None,
    label_columns: Sequence[str] | None = None,
    known: Sequence[Any] = (),
) -> Graph:
    """Read a graph from files. Ids and labels are text, and what does not match is logged.

    Args:
        edges: An edge list, an adjacency list or arrays.
        features: A table, JSON lists of feature ids, or arrays. A node that only this file
            names is isolated.
        labels: A table or arrays.
        edge_columns: The two ends of an edge. Give columns by name, or by position from 1.
        edge_format: ``"adjlist"`` or ``"table"``; by default the suffix decides.
        feature_columns: The column of ids, then any others to keep.
        label_columns: The column of nodes and that of labels.
        known: Ids from other files, which tell a header from data.
    """
    sources = [_opened(path) for path in (features, labels)]
    listed = [s.text(0).iloc[1:] for s in sources if isinstance(s, Table)]
    known = pd.concat([pd.Series(known, dtype=str), *listed])
    pairs, linked = read_edges(edges, edge_columns, edge_format, known)
    ids, matrix, names = _in_order(linked), None, None
    if features is not None:
        owners, matrix, names = read_vectors(sources[0], columns=feature_columns, known=linked)
        owners = _matched(features, owners, matrix.shape[0], linked)
        ids = _in_order(linked.union(owners, sort=False))
        _report(features, "are in no edge, and count as isolated", owners.difference(linked))
        _report(features, "of the graph have no features", linked.difference(owners))
        matrix = _arranged(matrix, owners.get_indexer(ids))
    graph = replace(Graph.of(ids.get_indexer(linked)[pairs], ids, matrix), feature_names=names)
    if labels is None:
        return graph
    given = read_labels(sources[1], columns=label_columns, known=ids)
    by_row = isinstance(given.index, pd.RangeIndex)
    given.index = _matched(labels, None if by_row else given.index, len(given), ids)
    _report(labels, "are not in the graph, and are left out", given.index.difference(ids))
    return graph.labelled(given.reindex(ids).to_numpy(object, na_value=None))


def row_ids(source: File, rows: int, nodes: pd.Index) -> pd.Index:
    """Return ids for rows that have none: they count from 0, or from 1 if the nodes do."""
    for first in 0, 1:
        if nodes.isin(ids := pd.RangeIndex(first, first + rows).astype(str)).all():
            return ids
    raise ValueError(
        f"{source} has no ids, so its {rows} rows must be the nodes 0 to {rows - 1}, or 1 to "
        f"{rows}. But the graph has a node {nodes.difference(ids)[-1]!r}."
    )


def _opened(path: File | None) -> Any:
    return path if path is None or suffix(path) in (*arrays.SUFFIXES, ".json") else read_table(path)


def _in_order(ids: pd.Index) -> pd.Index:
    """Sort ids, so that the order of a file's rows changes nothing; 9 comes before 10."""
    ids = ids.astype(str).sort_values()
    return ids[np.argsort(ids.str.len(), kind="stable")]


def _matched(path: File, owners: pd.Index | None, rows: int, ids: pd.Index) -> pd.Index:
    """Return the ids of a file's rows, if they are the graph's."""
    if owners is None:
        return row_ids(path, rows, ids)
    if 2 * (shared := owners.isin(ids).sum()) < min(len(owners), len(ids)):
        raise ValueError(
            f"{path}: only {shared} of its {len(owners)} ids are in the graph. They look like "
            f"{owners.difference(ids)[:3].tolist()}, and the graph's like {ids[:3].tolist()}."
        )
    return owners


def _arranged(matrix: Matrix, rows: np.ndarray) -> Matrix:
    """Return the rows of a matrix, with zeros where a row is -1."""
    (found,) = np.nonzero(rows >= 0)
    places = np.ones(len(found), np.float32), (found, rows[found])
    return sp.csr_array(places, shape=(len(rows), matrix.shape[0])) @ matrix


def _report(path: File, what: str, ids: pd.Index) -> None:
    if len(ids):
        log.warning("%s: %d node(s) %s, such as %r.", path, len(ids), what, ids[0])
