"""Link prediction: rank a node's held-out neighbour among nodes that it has no link to."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from robustopt_io import Graph
from robustopt_tail import neighbours
from robustopt_tail.geometry import unit
from robustopt_tail.problem import MAX_DEGREE, Similarity

_RIVALS, _DRAWS = 5, 10
_MOST_QUERIES, _AT_ONCE = 3000, 256


@dataclass(frozen=True, eq=False)
class HeldOutLinks:
    """A graph that lacks some links, and the questions that they pose.

    Attributes:
        graph: What is left. Embed and refine this one.
        queries: The nodes that lost a link.
        answers: The other end of each link.
        rivals: ``[draws, queries, 5]`` nodes that the query has no link to in the whole graph.
    """

    graph: Graph
    queries: np.ndarray
    answers: np.ndarray
    rivals: np.ndarray

    @classmethod
    def of(cls, graph: Graph, rng: Generator, max_degree: int = MAX_DEGREE) -> "HeldOutLinks":
        """Take a link from each node of degree 2 to ``max_degree + 1``, but isolate no node."""
        links, left = graph.adjacency, graph.degree.copy()
        nodes = np.flatnonzero((left >= 2) & (left <= min(max_degree + 1, len(graph) - 2)))
        nodes = rng.permutation(nodes)
        taken: dict[int, int] = {}
        for node, other in np.stack([nodes, neighbours.step(links, nodes, rng)], 1).tolist():
            if min(left[node], left[other]) > 1 and taken.get(other) != node:
                taken[node] = other
                left[[node, other]] -= 1
        if not taken:
            raise ValueError(f"No node of degree 2 to {max_degree + 1} has a link to spare.")
        queries, answers = np.array(list(taken.items())).T
        owners = np.broadcast_to(queries[:, None], (_DRAWS, len(queries), _RIVALS))
        rivals = owners.copy()
        while (bad := (rivals == owners) | neighbours.linked(links, owners, rivals)).any():
            rivals[bad] = rng.integers(len(graph), size=bad.sum())
        rest = replace(graph, adjacency=neighbours.without(links, queries, answers))
        return cls(rest, queries, answers, rivals)

    def score(self, x: np.ndarray, similarity: Similarity = "cosine") -> dict[str, float]:
        """Return the means of `each`."""
        return {name: float(found.mean()) for name, found in self.each(x, similarity).items()}

    def each(self, x: np.ndarray, similarity: Similarity = "cosine") -> dict[str, np.ndarray]:
        """Return each query's scores in percent, for up to 3,000 queries.

        MRR and Hit@1 rank the answer among its five rivals. Hits@10 and recall@20 rank it among
        all nodes but the query's known neighbours and, between users and items, its own side.
        A tie counts against the answer.
        """
        keys = unit(x) if similarity == "cosine" else x / (np.abs(x).max() or 1)
        count, few, every = min(len(self.queries), _MOST_QUERIES), [], []
        for part in np.split(np.arange(count), range(_AT_ONCE, count, _AT_ONCE)):
            queries, rows = self.queries[part], np.arange(len(part))
            scores = keys[queries] @ keys.T
            ahead = scores >= scores[rows, self.answers[part], None]
            few.append(1 + ahead[rows[:, None], self.rivals[:, part]].sum(-1))
            ahead[self.graph.adjacency[queries].nonzero()] = False
            ahead[rows, queries] = ahead[rows, self.answers[part]] = False
            if self._sides.any():
                ahead &= self._sides[queries, None] * self._sides <= 0
            every.append(1 + ahead.sum(1))
        among_few, among_all = np.concatenate(few, axis=1), np.concatenate(every)
        return {
            "MRR": 100 * (1 / among_few).mean(0),
            "Hit@1": 100 * (among_few == 1).mean(0),
            "hits@10": 100.0 * (among_all <= 10),
            "recall@20": 100.0 * (among_all <= 20),
        }

    @cached_property
    def _sides(self) -> np.ndarray:
        return neighbours.sides(self.graph.adjacency)
