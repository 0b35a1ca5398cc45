"""Turns the graphs of PyG, NetworkX and SciPy into a `Graph`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from robustopt_io.encoding import encode
from robustopt_io.graph import Graph, as_array, checked_features
from robustopt_io.leaks import leaking

_MOST_NODES = 2**31 - 1


def as_graph(
    source: Any, num_nodes: int | None = None, *, features: Any = None, directed: bool = False
) -> Graph:
    """Return any supported graph as a `Graph`.

    Args:
        source: A PyG ``Data``, which may have ``edge_weight``; a NetworkX graph, whose nodes may
            have the attributes ``x`` and ``y`` or ``label``, and its edges ``weight``; a SciPy
            sparse matrix of weights; or ``[2, edges]`` node numbers.
        num_nodes: The number of nodes, where the edges alone do not tell.
        features: A row for each node, in place of the graph's own. A DataFrame, here or as a
            ``Data``'s ``x``, is indexed by node and may have raw columns.
        directed: Keep the edges' directions, as evidence of their own.
    """
    if features is not None:
        return _featured(as_graph(source, num_nodes, directed=directed), features)
    if isinstance(source, Graph):
        return source
    if sp.issparse(source):
        if source.shape[0] != source.shape[1]:
            raise ValueError(f"An adjacency matrix must be square, not {source.shape}.")
        links = sp.coo_array(source)
        edges = np.stack([links.row, links.col])
        return Graph.of(
            edges, pd.RangeIndex(source.shape[0]), weights=links.data, directed=directed
        )
    if hasattr(source, "adjacency") and hasattr(source, "nodes"):
        return _from_networkx(source, directed)
    if hasattr(source, "edge_index"):
        return _from_data(source, directed)
    return _from_pairs(source, num_nodes, None, directed)


def _from_pairs(source: Any, num_nodes: int | None, weights: Any, directed: bool) -> Graph:
    if isinstance(source, tuple | list) and len({np.shape(part) for part in source[:2]}) > 1:
        raise ValueError(
            "The data is no graph. For inputs and labels, use the sampler class-episodes and a "
            "backbone of your own."
        )
    edges = as_array(source)
    if edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind not in "iu":
        raise ValueError(
            "A graph is a PyG Data, a NetworkX graph, a SciPy sparse matrix or [2, edges] "
            f"integers, not {type(source).__name__} of shape {list(edges.shape)}."
        )
    count = int(edges.max(initial=-1)) + 1 if num_nodes is None else num_nodes
    if count > _MOST_NODES:
        raise ValueError(f"Node {count - 1} is past the limit of {_MOST_NODES} nodes.")
    return Graph.of(edges, pd.RangeIndex(count), weights=weights, directed=directed)


def _from_data(data: Any, directed: bool) -> Graph:
    x, y, edges = getattr(data, "x", None), getattr(data, "y", None), data.edge_index
    weights = getattr(data, "edge_weight", None)
    if edges is None and "adj_t" in data:
        adj_t = data.adj_t
        links = sp.coo_array(adj_t.to_scipy() if hasattr(adj_t, "to_scipy") else as_array(adj_t))
        edges, weights = np.stack([links.col, links.row]), links.data
    elif edges is None:
        edges = np.empty((2, 0), int)
    elif weights is None and hasattr(data, "weight") and data.is_edge_attr("weight"):
        weights = data.weight
    sized = x if x is not None else y
    if "num_nodes" in data or sized is None:
        count = data.num_nodes
    else:
        count = np.shape(sized)[0] if isinstance(sized, list) else sized.shape[0]
    graph = _from_pairs(edges, count, weights, directed)
    if getattr(data, "node_type", None) is not None:
        graph = replace(graph, kinds=as_array(data.node_type))
    if y is None:
        return _featured(graph, x)
    labels = np.array(y, dtype=object) if isinstance(y, list) else as_array(y)
    if labels.size != len(labels):
        if labels.ndim != 2 or not np.isin(labels, (0, 1)).all():
            raise ValueError(
                f"y has shape {list(labels.shape)}, but needs one label for each node, or a column "
                "of 0 and 1 for each label."
            )
        labels = np.fromiter(
            (frozenset(np.flatnonzero(row).tolist()) or None for row in labels), object
        )
    # Any negative number marks an unlabelled node, such as torch's ignore_index.
    graph = graph.labelled(labels.ravel().clip(-1) if labels.dtype.kind == "i" else labels.ravel())
    return _featured(graph, x, getattr(y, "name", None) or "y")


def _featured(graph: Graph, features: Any, label_name: Any = "y") -> Graph:
    """Return the graph with these features. A DataFrame is encoded, without its labels."""
    names = None
    if isinstance(features, pd.DataFrame):
        source, index = "The DataFrame of features", features.index
        rows = index.get_indexer(graph.ids) if index.is_unique else np.full(len(graph), -1)
        if (rows < 0).any():
            raise ValueError(
                f"{source} needs one row for each node, such as {graph.ids[rows.argmin()]!r}, "
                f"in its index, which starts {index[:3].tolist()}. Use set_index or reset_index."
            )
        frame = features.iloc[rows].set_axis(graph.ids)
        labels = pd.Series(graph.labels, graph.ids, name=label_name)
        features, names = encode(frame.loc[:, ~leaking(frame, [labels], source)], source)
    return replace(graph, features=checked_features(features, graph.ids), feature_names=names)


def _from_networkx(source: Any, directed: bool) -> Graph:
    ids = pd.Index(list(source), dtype=object, tupleize_cols=False)
    position = {node: index for index, node in enumerate(source)}
    edges = np.array([(position[a], position[b]) for a, b in source.edges()], int).reshape(-1, 2)
    values = [found for _, found in source.nodes(data=True)]
    rows = [as_array(found["x"]).ravel() for found in values if "x" in found]
    if rows and (len(rows) < len(ids) or len({len(row) for row in rows}) > 1):
        raise ValueError("Give every node an attribute `x` of the same length, or none.")
    weights = [weight for *_, weight in source.edges(data="weight")]
    weighted = any(weight is not None for weight in weights)
    weights = [1 if weight is None else weight for weight in weights]
    x, directed = np.stack(rows) if rows else None, directed and source.is_directed()
    graph = Graph.of(edges.T, ids, x, weights if weighted else None, directed)
    if values and all("bipartite" in found for found in values):
        graph = replace(graph, kinds=pd.factorize(pd.Series([v["bipartite"] for v in values]))[0])
    # Two lone real numbers named x and y are a place on a map, and no feature with its label.
    if x is not None and x.shape[1] == 1 and all(isinstance(v.get("y"), float) for v in values):
        places = np.column_stack([x, [found["y"] for found in values]])
        if (places[:, 1] % 1).any():
            return _featured(graph.labelled(found.get("label") for found in values), places)
    return graph.labelled(found.get("y", found.get("label")) for found in values)
