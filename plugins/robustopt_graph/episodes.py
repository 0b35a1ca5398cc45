"""N-way K-shot episodes of nodes."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveInt

import robustopt as ro
from robustopt_io import Graph, as_graph


@dataclass(frozen=True, kw_only=True)
class _Nodes(ro.Items):
    graph: Graph
    noun = "nodes"


class Episodes(ro.Episodes):
    """Episodes on a graph. Tasks hold node numbers; ``ways`` classes are held out."""

    ways: Annotated[int, Field(ge=2)] = 2
    queries: PositiveInt = 12
    max_splits: PositiveInt = 21

    def items(self, data: Any) -> _Nodes:
        if isinstance(data, _Nodes):
            return data
        graph = as_graph(data)
        return _Nodes(graph.y, graph.classes.tolist(), graph=graph)

    def held_out(self, classes: int) -> int:
        return self.ways


class FarEpisodes(Episodes):
    """Episodes whose queries lie far from every support node.

    Attributes:
        distance: The fewest hops from the support set. A class with too few such nodes gives its
            farthest ones.
    """

    distance: Annotated[int, Field(ge=2)] = 4

    def choose(
        self, items: Any, members: list[np.ndarray], count: int, rng: Generator
    ) -> np.ndarray:
        nodes, by_class = (
            super().choose(items, members, count, rng),
            {items.y[m[0]]: m for m in members},
        )
        for episode in nodes:
            hops = items.graph.distances(episode[:, : self.shots].ravel(), self.distance)
            for row in episode:
                candidates = by_class[items.y[row[0]]]
                order = np.argsort(hops[candidates] + rng.random(len(candidates)))
                row[self.shots :] = candidates[order[-self.queries :]]
        return nodes
