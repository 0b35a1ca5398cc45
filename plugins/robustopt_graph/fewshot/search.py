"""Ranks all nodes by their likeness to a few positive examples."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from robustopt_io import Graph

_SHARPNESS = 8.0
"""A cosine that is higher by ``1 / 8`` is worth ``e`` times the PageRank."""
_RESTART = 0.15
_ROUNDS = 40
_FLOOR = 0.01
"""A node that no walk reaches keeps this share of the mean PageRank, so its likeness counts."""


def search(
    graph: Graph, z: Tensor, examples: Iterable[Any], top: int | None = None
) -> pd.DataFrame:
    """Return the columns ``node`` and ``score``, best first and without the examples.

    With ``z`` a node's embedding, ``p`` its PageRank when walks restart at the ``k`` examples,
    ``d`` its degree and ``u`` its standardised ``log d``::

        score = 8 cos(z, mean z of the examples)
              + log((nodes * p + 0.01) / sqrt d)
              + u * (sum of the examples' u) / (k + 1)

    PageRank favours hubs whatever the examples are. The root tempers that, and the last term
    brings it back if the examples are hubs: it is a Gaussian's log-likelihood ratio.
    It reads no label. A score orders the nodes of one search, and is not a probability.

    Args:
        graph: The graph. Only nodes of the examples' kinds are ranked.
        z: Its nodes' embeddings.
        examples: Ids or a mask.
        top: The most nodes to return; by default, all.
    """
    if isinstance(examples, str | pd.DataFrame) or not isinstance(examples, Iterable):
        raise TypeError(f"Give the examples as a list of nodes, not as {type(examples).__name__}.")
    if top is not None and top < 1:
        raise ValueError(f"top must be at least 1, not {top}.")
    given = np.unique(graph.locate(examples))
    if not len(given):
        raise ValueError("There are no examples. Give at least one node to search from.")
    centre = z[given].mean(0)
    cosine = (z @ centre / centre.norm().clamp_min(1e-12)).cpu().numpy()
    score = _SHARPNESS * cosine + np.log(len(graph) * pagerank(graph, given) + _FLOOR)
    size = np.log(graph.degree.clip(1))
    u = (size - size.mean()) / max(size.std(), 1e-6)
    score += u * u[given].sum() / (len(given) + 1) - size / 2
    order = np.argsort(-score, kind="stable")
    order = order[~np.isin(order, given) & graph.alike(given)[order]][:top]
    return pd.DataFrame({"node": graph.ids[order], "score": score[order].astype(float)})


def pagerank(graph: Graph, sources: np.ndarray) -> np.ndarray:
    """Return the share of its time that a walk spends at each node, if it restarts at sources."""
    links = graph.weighted
    strength = links.sum(axis=1)
    start = np.zeros(len(graph), np.float32)
    start[sources] = 1 / len(sources)
    rank, outgoing = start, np.where(strength > 0, strength, 1)
    for _ in range(_ROUNDS):
        rank = (1 - _RESTART) * (links @ (rank / outgoing))
        rank += (1 - rank.sum()) * start
    return rank
