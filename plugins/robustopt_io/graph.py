"""One form for every graph, whatever object or file it came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp

Matrix: TypeAlias = np.ndarray | sp.csr_array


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
        x, y = checked_features(features, ids), np.full(len(ids), -1)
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
        values = np.asarray(as_array(weights), np.float64).ravel()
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


def as_array(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value if sp.issparse(value) else np.asarray(value)
    value = value.detach().cpu()
    value = value.float() if value.is_floating_point() else value
    if str(value.layout) == "torch.strided":
        return value.numpy()
    value = value.to_sparse_coo().coalesce()
    return sp.csr_array((value.values().numpy(), value.indices().numpy()), shape=value.shape)


def checked_features(features: Any, ids: pd.Index) -> Matrix | None:
    """Return features as finite float32, sparse if they are given so."""
    if features is None:
        return None
    x = as_array(features)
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
