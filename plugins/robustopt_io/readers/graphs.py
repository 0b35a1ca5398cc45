"""Joins the files of edges, features and labels into one graph, by their ids."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from robustopt_io.content import File
from robustopt_io.graph import Graph
from robustopt_io.ids import in_order, matched
from robustopt_io.readers.edges import read_edges
from robustopt_io.readers.features import Columns, Sources, joined, listed, open_features
from robustopt_io.readers.labels import read_labels
from robustopt_io.tables.table import Source, Table, opened

log = logging.getLogger(__name__)


def read_graph(
    edges: File | pd.DataFrame,
    features: Sources | None = None,
    labels: Source | None = None,
    *,
    edge_columns: Sequence[str] | None = None,
    edge_format: str | None = None,
    edge_weights: str | None = None,
    directed: bool = False,
    node_kinds: str | None = None,
    feature_columns: Columns = None,
    categories: Sequence[str] | None = None,
    label_columns: Sequence[str] | None = None,
    multi_label: str | None = None,
    unlabelled: str | None = None,
    support: Source | None = None,
    support_columns: Sequence[str] | None = None,
    known: Sequence[Any] = (),
) -> Graph:
    """Read a graph from files or DataFrames. Ids and labels are text, and mismatches are logged.

    Where a table's header or separator is in doubt, give its path through `table_file`.

    Args:
        edges: An edge list, an adjacency list or arrays.
        features: What `read_features` takes. A node that only these files name is isolated.
        labels: A table or arrays.
        edge_columns: The two ends of an edge. Give columns by name, or by position from 1.
        edge_format: ``"adjlist"`` or ``"table"``; by default the suffix decides.
        edge_weights: The column or array of weights, or ``"none"``. By default, the one that is
            named ``weight`` or ``sign``, or the values of a matrix. A negative weight is a sign.
        directed: Keep the edges' directions, as evidence of their own.
        node_kinds: ``"two"`` if the ends of an edge are two kinds of node, whose ids then start
            with their kind, as in ``user:7``; ``"one"`` if they only seem to be.
        feature_columns: The column of ids, then any others to keep; or such a list for each file.
        categories: Columns of features that are categories, even if they look like numbers.
        label_columns: The column of labels, which that of nodes may precede.
        multi_label: Of a cell with several labels, keep ``"all"``, the ``"first"``, or the
            ``"whole"`` text as one class.
        unlabelled: What stands for no label in a table, besides an empty cell; by default, -1.
        support: Examples of new classes. They stay out of the graph, and out of its features.
        support_columns: Their column of nodes and that of labels.
        known: Ids from other files, which tell a header from data.

    Examples:
        >>> edges = pandas.DataFrame({"from": ["ann", "bob"], "to": ["bob", "cy"]})
        >>> graph = robustopt_graph.read_graph(edges, labels=pandas.Series({"ann": "red"}))
        >>> dict(zip(graph.ids, graph.labels))
        {'cy': None, 'ann': 'red', 'bob': None}
    """
    sources = [s if isinstance(s, pd.DataFrame) else opened(s) for s in listed(features)]
    label_source = None if labels is None else opened(labels)
    named = [s.text(0).iloc[1:] for s in (*sources, label_source) if isinstance(s, Table)]
    known = pd.concat([pd.Series(known, dtype="string[pyarrow]"), *named])
    pairs, linked, weights, kinds = read_edges(
        edges, edge_columns, edge_format, known, edge_weights, node_kinds
    )
    ids, files = linked, open_features(sources, linked, feature_columns) if sources else []
    for file in files:
        ids = ids.union(file.ids, sort=False)
        _report(file.path, "are in no edge, and count as isolated", file.ids.difference(linked))
        _report(file.path, "of the graph have no features", linked.difference(file.ids))
    ids, given, matrix, names = in_order(ids), [], None, None
    read = partial(read_labels, known=ids, multi_label=multi_label, unlabelled=unlabelled)
    if label_source is not None:
        path = label_source.path if isinstance(label_source, Table) else label_source
        found = read(label_source, columns=label_columns)
        by_row = isinstance(found.index, pd.RangeIndex)
        found.index = matched(path, None if by_row else found.index, len(found), ids)
        _report(path, "are not in the graph, and are left out", found.index.difference(ids))
        given.append(found)
    if files:
        if support is not None:
            given.append(read(support, columns=support_columns))
        _, matrix, names = joined(files, ids, categories, given)
    graph = Graph.of(ids.get_indexer(linked)[pairs], ids, matrix, weights, directed)
    # A node that is in no edge may be of either kind, so it counts as the first.
    kinds = None if kinds is None else np.append(kinds, 0)[linked.get_indexer(ids)]
    graph = replace(graph, feature_names=names, kinds=kinds)
    if labels is None:
        return graph
    return graph.labelled(given[0].reindex(ids).to_numpy(object, na_value=None))


def _report(path: File, what: str, ids: pd.Index) -> None:
    if len(ids):
        log.warning("%s: %d node(s) %s, such as %r.", path, len(ids), what, ids[0])
