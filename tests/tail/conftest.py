import networkx as nx
import numpy as np
import pytest

from robustopt_graph import as_graph
from robustopt_tail import Problem


@pytest.fixture(scope="session")
def graph():
    """Three communities of 40 heads each, with 30 tails of one to three links hanging off each."""
    rng, network = np.random.default_rng(0), nx.planted_partition_graph(3, 40, 0.35, 0.01, seed=0)
    for tail in range(120, 210):
        heads = 40 * (tail % 3) + rng.choice(40, rng.integers(1, 4), replace=False)
        network.add_edges_from((tail, int(head)) for head in heads)
    return as_graph(network).labelled([n // 40 if n < 120 else n % 3 for n in network])


@pytest.fixture
def x(graph):
    """Vectors near their class's centre for heads, and far from it for tails."""
    rng = np.random.default_rng(1)
    noise = np.where(graph.degree > 5, 0.5, 3)[:, None] * rng.normal(size=(len(graph), 12))
    return (1 + rng.normal(size=(3, 12))[graph.y] + noise).astype(np.float32)


@pytest.fixture
def problem(graph, x):
    return Problem(graph.adjacency, x)


@pytest.fixture
def accuracy(graph, problem):
    """Return the share of tails whose vector is nearest to the mean of their own class's heads."""
    means = np.stack([problem.x[problem.is_head & (graph.y == c)].mean(0) for c in range(3)])

    def share(tails):
        nearest = np.linalg.norm(tails[:, None] - means, axis=-1).argmin(1)
        return np.mean(nearest == graph.y[problem.tails])

    return share
