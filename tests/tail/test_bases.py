import networkx as nx
import numpy as np
import pytest

from robustopt_graph import as_graph
from robustopt_tail import ARGA, DDGCN, SDNE, DeepWalk, GraphSAGE, Node2Vec, score_classes
from robustopt_tail.evaluation.datasets import Benchmark

BASES = [DeepWalk(width=16, walks=4), Node2Vec(width=16, walks=4)]
BASES += [base(width=16, steps=40, lr=0.02) for base in (GraphSAGE, SDNE, ARGA, DDGCN)]


@pytest.mark.parametrize("base", BASES, ids=lambda base: type(base).__name__)
def test_a_base_separates_communities_and_repeats_with_its_seed(graph, base):
    x, even = base(graph, 1), np.arange(0, 120, 2)
    assert x.shape == (len(graph), 16) and x.dtype == np.float32
    assert score_classes(x, Benchmark.of(graph).labels, even, even + 1)["accuracy"] > 90
    np.testing.assert_array_equal(base(graph, 1), x)


def test_an_isolated_node_gets_a_small_vector():
    lengths = np.linalg.norm(DeepWalk()(as_graph(np.array([[0, 1], [1, 2]]), 4)), axis=1)
    assert 0 < lengths[3] < lengths[:3].min()


def test_node2vec_steps_by_its_three_weights():
    graph = as_graph(np.array([[0, 0, 1, 1], [1, 2, 2, 3]]))
    walks = Node2Vec(p=0.5, q=2, walks=8000, length=3).wander(graph, np.random.default_rng(0))
    ends = walks[(walks[:, 0] == 0) & (walks[:, 1] == 1), 2]
    np.testing.assert_allclose(np.bincount(ends) / len(ends), np.array([4, 0, 2, 1]) / 7, atol=0.03)


def test_a_biased_walk_starts_at_tails_more_often(graph):
    walks = DeepWalk(walks=2, boost=3).wander(graph, np.random.default_rng(0))
    np.testing.assert_array_equal(np.bincount(walks[:, 0]), np.where(graph.degree > 5, 2, 6))
    assert graph.adjacency[walks[:, :-1].ravel(), walks[:, 1:].ravel()].all()


def test_a_graph_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="up to 20000 nodes"):
        SDNE()(as_graph(nx.path_graph(20_001)))
