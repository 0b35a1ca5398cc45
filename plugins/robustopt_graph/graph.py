"""One form for every graph, whatever object or file it came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp

from robustopt_graph.encoding import encode
from robustopt_graph.leaks import leaking

Matrix: TypeAlias = np.ndarray | sp.csr_array

_MOST_NODES = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Graph:
    """A graph with its features and labels. `as_graph` and `read_graph` make one.

    Attributes:
        adjacency: Symmetric and binary, with no self-loops and no edge of negative weight.
        ids: The user's name for each node.
        features: A row for each node, dense or sparse; None if there are none.
        y: Each node's position in ``classes``, or -1 if it is unlabelled.
        classes: The user's labels.
        feature_names: The name of each feature, where the source gives names.
        weights: Symmetric, in the pattern of ``adjacency``, and scaled to a mean of 1, so that
            their unit changes nothing; None if all edges weigh the same.
        arcs: The edges with their directions and signs, if they have either.
        kinds: A number for each node's kind, such as user or film, if there are several.
    """

    adjacency: sp.csr_array
    ids: pd.Index
    features: Matrix | None
    y: np.ndarray
    classes: pd.Index = field(default_factory=lambda: pd.Index([]))
    feature_names: pd.Index | None = None
    weights: sp.csr_array | None = None
    arcs: sp.csr_array | None = None
    kinds: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        edges: np.ndarray,
        ids: pd.Index,
        features: Any = None,
        weights: Any = None,
        directed: bool = False,
    ) -> "Graph":
        """Return an unlabelled graph from ``[2, edges]`` positions in ``ids``.

        The weights of a repeated edge add up, and of its two directions the heavier counts. An
        edge of weight 0 is no edge, and a negative weight is a sign.
        """
        if edges.size and not 0 <= edges.min() <= edges.max() < len(ids):
            raise ValueError(
                f"The edges name nodes {edges.min()} to {edges.max()}, but the graph has nodes 0 "
                f"to {len(ids) - 1}."
            )
        values = np.ones(edges.shape[1], bool) if weights is None else _weights(weights, edges, ids)
        (adjacency, weights), arcs = _links(edges, ids, values), _arcs(edges, ids, values, directed)
        x, y = _checked(features, ids), np.full(len(ids), -1)
        return cls(adjacency, ids, x, y, weights=weights, arcs=arcs)

    def __post_init__(self) -> None:
        # After `replace(graph, adjacency=...)`, edges keep their weights and new ones get the mean.
        old, links = self.weights, self.adjacency
        if old is None or (
            np.array_equal(old.indptr, links.indptr) and np.array_equal(old.indices, links.indices)
        ):
            return
        kept = np.asarray(old[links.nonzero()] if links.nnz else [], np.float32).ravel()
        parts = np.where(kept > 0, kept, np.float32(1)), links.indices, links.indptr
        object.__setattr__(self, "weights", sp.csr_array(parts, shape=links.shape))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def weighted(self) -> sp.csr_array:
        """The weights, or the adjacency matrix if there are none."""
        return self.adjacency if self.weights is None else self.weights

    @cached_property
    def is_directed(self) -> bool:
        return self.arcs is not None and bool((self.arcs != self.arcs.T).nnz)

    @property
    def relations(self) -> list[sp.csr_array]:
        """A matrix for each kind of neighbour: by sign, and by the direction of the edge."""
        if self.arcs is None:
            return [self.weighted]
        ways = [self.arcs, sp.csr_array(self.arcs.T)] if self.is_directed else [self.arcs]
        return [part for way in ways for sign in (1, -1) if (part := (sign * way).maximum(0)).nnz]

    def alike(self, nodes: np.ndarray) -> np.ndarray:
        """Return a mask of all the nodes that are of a kind that these nodes have."""
        kinds = np.zeros(len(self), bool) if self.kinds is None else self.kinds
        return np.isin(kinds, kinds[nodes])

    @cached_property
    def degree(self) -> np.ndarray:
        """The number of distinct other neighbours of each node."""
        return np.diff(self.adjacency.indptr)

    @property
    def width(self) -> int:
        """The number of features, or of the columns that stand in for them."""
        return 32 if self.features is None else self.features.shape[1]

    def distances(self, sources: np.ndarray, most: int) -> np.ndarray:
        """Return each node's hops from the nearest source, or ``most`` if it is farther."""
        hops = np.full(len(self), most)
        for depth in range(most):
            sources = np.unique(sources[hops[sources] == most])
            hops[sources] = depth
            sources = self.adjacency[sources].indices if depth + 1 < most else sources
        return hops

    @property
    def edge_index(self) -> Any:
        """Both directions of every edge, as torch-geometric takes them."""
        import torch

        return torch.from_numpy(np.stack(self.adjacency.nonzero())).long()

    @property
    def labels(self) -> np.ndarray:
        """Each node's label, or None."""
        return np.append(self.classes.to_numpy(object), np.array(None))[self.y]

    def labelled(self, labels: Iterable[Any]) -> "Graph":
        """Return the graph with a label for each node. None, NaN and the number -1 mean none."""
        found = pd.Series(labels if isinstance(labels, np.ndarray) else list(labels), dtype=object)
        if len(found) != len(self):
            raise ValueError(f"There are {len(found)} labels for {len(self)} nodes.")
        if has_sets := {set, list, frozenset} & set(map(type, found)):
            found = found.map(lambda label: frozenset(label) if type(label) in has_sets else label)
        y, classes = pd.factorize(found.mask(found == -1), sort=not has_sets)
        return replace(self, y=y, classes=classes.infer_objects())

    def without(self, classes: Iterable[Any]) -> "Graph":
        """Return the graph with the nodes of these classes unlabelled."""
        hidden = np.isin(self.y, np.flatnonzero(self.classes.isin(list(classes))))
        return self.labelled(np.where(hidden, -1, self.labels))

    def locate(self, nodes: Iterable[Any]) -> np.ndarray:
        """Return the positions of nodes that are given by their ids."""
        names = list(nodes.tolist() if hasattr(nodes, "tolist") else nodes)
        if names and all(isinstance(name, bool) for name in names):
            if len(names) != len(self):
                raise ValueError(f"The mask has {len(names)} entries for {len(self)} nodes.")
            return np.flatnonzero(names)
        names = [name.item() if hasattr(name, "item") else name for name in names]
        found = self.ids.get_indexer(pd.Index(names, dtype=object, tupleize_cols=False))
        if (found < 0).any():
            raise ValueError(
                f"{(found < 0).sum()} node(s) are not in the graph, such as "
                f"{names[found.argmin()]!r}. Its ids look like {self.ids[:3].tolist()}."
            )
        return found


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
    edges = _array(source)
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
        links = sp.coo_array(adj_t.to_scipy() if hasattr(adj_t, "to_scipy") else _array(adj_t))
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
        graph = replace(graph, kinds=_array(data.node_type))
    if y is None:
        return _featured(graph, x)
    labels = np.array(y, dtype=object) if isinstance(y, list) else _array(y)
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
    return replace(graph, features=_checked(features, graph.ids), feature_names=names)


def _from_networkx(source: Any, directed: bool) -> Graph:
    ids = pd.Index(list(source), dtype=object, tupleize_cols=False)
    position = {node: index for index, node in enumerate(source)}
    edges = np.array([(position[a], position[b]) for a, b in source.edges()], int).reshape(-1, 2)
    values = [found for _, found in source.nodes(data=True)]
    rows = [_array(found["x"]).ravel() for found in values if "x" in found]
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


def _links(
    edges: np.ndarray, ids: pd.Index, values: np.ndarray
) -> tuple[sp.csr_array, sp.csr_array | None]:
    """Return the adjacency matrix and the weights, as `Graph` holds them."""
    kept = (edges[0] != edges[1]) & (values > 0)
    values, (rows, columns) = values[kept], edges[:, kept].astype(np.int32)
    # Equal weights say nothing, even where an edge is listed twice.
    equal = (values == values[:1]).all()
    values = values.astype(bool) if equal else values / values.max()
    links = sp.csr_array((values, (rows, columns)), shape=(len(ids),) * 2)
    links = links.maximum(links.T)
    adjacency = links.astype(bool).astype(np.float32)
    if (links.data == links.data[:1]).all():
        return adjacency, None
    scaled = (links.data / links.data.mean()).clip(1e-30).astype(np.float32)
    return adjacency, sp.csr_array((scaled, links.indices, links.indptr), shape=links.shape)


def _arcs(
    edges: np.ndarray, ids: pd.Index, values: np.ndarray, directed: bool
) -> sp.csr_array | None:
    if not (directed or (values < 0).any()):
        return None
    kept, shape = (edges[0] != edges[1]) & (values != 0), (len(ids),) * 2
    if (np.abs(values[kept].astype(float)) == np.abs(values[kept][:1].astype(float))).all():
        arcs = sp.csr_array((values[kept].astype(float), edges[:, kept]), shape).sign()
    else:
        arcs = sp.csr_array((values[kept] / np.abs(values[kept]).mean(), edges[:, kept]), shape)
    if not directed:
        arcs = arcs.maximum(arcs.T).maximum(0) + arcs.minimum(arcs.T).minimum(0)
    is_plain = not ((arcs != arcs.T).nnz or (arcs.data < 0).any())
    return None if is_plain else sp.csr_array(arcs, dtype=np.float32)


def _weights(weights: Any, edges: np.ndarray, ids: pd.Index) -> np.ndarray:
    try:
        values = np.asarray(_array(weights), np.float64).ravel()
    except (TypeError, ValueError) as error:
        raise ValueError(f"An edge's weight must be a number: {error}.") from None
    if len(values) != edges.shape[1]:
        raise ValueError(f"There are {len(values)} weights for {edges.shape[1]} edges.")
    if not (fits := np.isfinite(values)).all():
        source, target = ids[edges[:, fits.argmin()]].tolist()
        raise ValueError(
            f"The edge from {source!r} to {target!r} has the weight {values[fits.argmin()]}. "
            "Mend it, or give the edges without weights."
        )
    if len(values) and not values.any():
        raise ValueError("Every weight is 0, which leaves no edge. Give --edge-weights none.")
    return values


def _array(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value if sp.issparse(value) else np.asarray(value)
    value = value.detach().cpu()
    value = value.float() if value.is_floating_point() else value
    if str(value.layout) == "torch.strided":
        return value.numpy()
    value = value.to_sparse_coo().coalesce()
    return sp.csr_array((value.values().numpy(), value.indices().numpy()), shape=value.shape)


def _checked(features: Any, ids: pd.Index) -> Matrix | None:
    """Return features as finite float32, sparse if they are given so."""
    if features is None:
        return None
    x = _array(features)
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or x.shape[0] != len(ids):
        raise ValueError(f"The features have shape {list(x.shape)}, for {len(ids)} nodes.")
    with np.errstate(over="ignore"):
        x = sp.csr_array(x, dtype=np.float32) if sp.issparse(x) else np.asarray(x, np.float32)
    sums = x @ np.zeros(x.shape[1], np.float32) if sp.issparse(x) else np.einsum("ij->i", x)
    for node in np.flatnonzero(~np.isfinite(sums)):
        if not np.isfinite(x[[node]].data if sp.issparse(x) else x[node]).all():
            raise ValueError(f"The features of node {ids[node]} hold NaN or infinite values.")
    return x if x.shape[1] else None
