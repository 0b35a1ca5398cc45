"""Draws and averages over the rows of an adjacency matrix, for many nodes at once."""

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.random import Generator
from scipy.sparse.csgraph import breadth_first_order

NONE = -1
"""Pads a row of nodes."""


def step(links: sp.csr_array, nodes: np.ndarray, rng: Generator) -> np.ndarray:
    """Return a uniform neighbour of each node. Each must have one."""
    start = links.indptr[nodes]
    return links.indices[start + rng.integers(links.indptr[nodes + 1] - start)]


def sample(links: sp.csr_array, nodes: np.ndarray, count: int, rng: Generator) -> np.ndarray:
    """Return ``[*nodes, count]`` distinct neighbours, padded at the end with `NONE`.

    A node with no more than ``count`` gets them all, and `NONE` gets none. This is Floyd's
    algorithm, so a hub costs no more than any other node.
    """
    start = links.indptr[nodes]
    degree = np.where(nodes == NONE, 0, links.indptr[nodes + 1] - start)
    places = np.broadcast_to(np.arange(count), (*nodes.shape, count)).copy()
    crowded = degree > count
    chosen = places[crowded]
    for slot in range(count):
        last = degree[crowded] - count + slot
        drawn = rng.integers(last + 1)
        chosen[:, slot] = np.where((chosen[:, :slot] == drawn[:, None]).any(1), last, drawn)
    places[crowded] = chosen
    real = places < degree[..., None]
    places[real] = links.indices[(start[..., None] + places)[real]]
    return np.where(real, places, NONE)


def linked(links: sp.csr_array, nodes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Tell, pair by pair, whether two nodes are neighbours."""
    nodes, others = np.broadcast_arrays(nodes, others)
    if not nodes.size:
        return np.zeros(nodes.shape, bool)
    return links[nodes.ravel(), others.ravel()].reshape(nodes.shape) != 0


def averaging(links: sp.csr_array, weights: np.ndarray | None = None) -> sp.csr_array:
    """Return ``D^-1 A``, which averages over neighbours, each by its weight if they have any."""
    weights = np.ones(links.shape[1], np.float32) if weights is None else weights.astype(np.float32)
    shares = weights[links.indices] / np.repeat(links @ weights, np.diff(links.indptr))
    return sp.csr_array((shares, links.indices, links.indptr), shape=links.shape)


def hub_weights(links: sp.csr_array) -> np.ndarray:
    """Return how much each node counts as a neighbour: ``degree^-1/4``, since a hub says little."""
    return np.diff(links.indptr).clip(1) ** -0.25


def spreading(links: sp.csr_array) -> sp.csr_array:
    """Return ``W``, which averages over neighbours and discounts the hubs among them."""
    return averaging(links, hub_weights(links))


def sides(links: sp.csr_array) -> np.ndarray:
    """Return 1 and -1 for the two sides of a graph such as that of users and items, or all 0.

    A graph has sides if the component of its largest hub does, and holds most of its links.
    Nodes of other components get 0.
    """
    degree, side = np.diff(links.indptr), np.zeros(links.shape[0], int)
    order, parents = breadth_first_order(links, degree.argmax())
    side[order[0]] = 1
    for node in order[1:].tolist():
        side[node] = -side[parents[node]]
    crossing = (links @ side == -side * degree).all()
    return side * bool(crossing and 2 * degree[order].sum() > links.nnz)


def product(matrix: sp.csr_array, x: np.ndarray) -> np.ndarray:
    """Return ``matrix @ x`` in float32. A sparse product takes three times as long."""
    columns, starts, weights = map(torch.from_numpy, (matrix.indices, matrix.indptr, matrix.data))
    table = torch.from_numpy(x).float()
    sums = F.embedding_bag(columns, table, starts[:-1], mode="sum", per_sample_weights=weights)
    return sums.numpy()


def without(links: sp.csr_array, nodes: np.ndarray, others: np.ndarray) -> sp.csr_array:
    """Return the adjacency matrix without the links between these pairs, in either direction."""
    cut = sp.csr_array((np.ones(len(nodes), bool), (nodes, others)), shape=links.shape)
    return (links > cut + cut.T).astype(np.float32)


def filled(links: sp.csr_array, x: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each unknown row the mean of its known neighbours, working outwards.

    Returns:
        The rows, and which are now known. The others have no path to a known node, and are zero.
    """
    x, known = np.where(known[:, None], x, 0), known.copy()
    front = np.flatnonzero(~known & (links @ known > 0))
    while len(front):
        rows = links[front]
        x[front] = rows @ x / (rows @ known)[:, None]
        known[front] = True
        front = np.unique(rows.indices[~known[rows.indices]])
    return x, known
