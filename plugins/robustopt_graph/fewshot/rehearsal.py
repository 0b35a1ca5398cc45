"""Learns from a graph's known classes which experts will serve its new ones."""

import numpy as np
import torch
from torch import Tensor

from robustopt_graph.episodes import Episodes
from robustopt_graph.fewshot.panel import Panel
from robustopt_graph.fewshot.pool import Pool
from robustopt_graph.fewshot.prior import FEWEST, classes_with
from robustopt_graph.fewshot.spaces import Spaces
from robustopt_io import Graph

_EPISODES = 24
_WORK = 10**7
"""A larger graph gets fewer episodes, so that nodes and edges times episodes stay under this."""


def rehearse(graph: Graph, spaces: Spaces, z: Tensor, pool: Pool, seed: int) -> Tensor | None:
    """Return how far 2-way 1-shot episodes of the known classes move the pool's weights.

    New classes may differ from the known ones, so of ``k`` classes' word ``1 - 1 / k`` is taken.
    """
    classes = classes_with(graph, FEWEST)
    count = min(_EPISODES, _WORK // (len(graph) + graph.adjacency.nnz))
    if len(classes) < 2 or not count:
        return None
    source = Episodes(queries=FEWEST - 1).source(graph, classes)
    tasks, scores = source(count, np.random.default_rng(seed)), []
    for nodes, y, queries, _ in tasks:
        panel = Panel(spaces, z, nodes.numpy(), y.numpy())
        scores.append(panel(queries.numpy()))
    held = torch.cat(scores)
    after = pool.weights(held, tasks.query_y.flatten(), panel.traits)
    change = after - pool.weights(*panel.held_out(), panel.traits)
    # Nothing was learned of an expert that is silent in such episodes.
    return (1 - 1 / len(classes)) * change * (held.abs().amax((0, 1)) > 1e-6)
