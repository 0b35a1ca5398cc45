"""Random draws from the rows of an adjacency matrix, for many nodes at once."""

import numpy as np
import scipy.sparse as sp
from numpy.random import Generator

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


def averaging(links: sp.csr_array) -> sp.csr_array:
    """Return ``D^-1 A``, which averages over neighbours. An empty row stays empty."""
    degree = np.diff(links.indptr)
    shares = np.repeat(1 / np.maximum(degree, 1), degree).astype(np.float32)
    return sp.csr_array((shares, links.indices, links.indptr), shape=links.shape)
