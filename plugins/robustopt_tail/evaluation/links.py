"""Link prediction: rank a node's held-out neighbour among nodes that it has no link to."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from sklearn.preprocessing import normalize

from robustopt_graph import Graph
from robustopt_tail import neighbours
from robustopt_tail.problem import MAX_DEGREE

_RIVALS, _DRAWS = 5, 10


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

    def score(self, x: np.ndarray) -> dict[str, float]:
        """Return MRR and Hit@1 in percent. Candidates rank by their cosine with the query.

        A tie counts against the answer.
        """
        unit = normalize(x)
        asked = unit[self.queries, None]
        right = (asked * unit[self.answers, None]).sum(-1)
        ranks = 1 + np.stack([((asked * unit[r]).sum(-1) >= right).sum(1) for r in self.rivals])
        return {"MRR": 100 * np.mean(1 / ranks), "Hit@1": 100 * np.mean(ranks == 1)}
