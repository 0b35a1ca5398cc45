import networkx as nx
import numpy as np
import pytest

from robustopt_tail import Additive, ALaCarte, Dropout, Nonce2Vec, PageRank


@pytest.mark.parametrize("hops", [1, 2])
def test_additive_is_the_mean_of_the_other_nodes_within_reach(problem, hops):
    network = nx.from_scipy_sparse_array(problem.links)
    near = (nx.ego_graph(network, node, hops, center=False) for node in problem.tails)
    expected = [problem.x[list(nodes)].mean(0) for nodes in near]
    np.testing.assert_allclose(Additive(hops=hops)(problem), expected, atol=1e-5)


def test_pagerank_solves_its_linear_system(problem):
    loops = problem.links.toarray() + np.eye(len(problem.x))
    spread = loops / np.sqrt(np.outer(loops.sum(0), loops.sum(0)))
    centre = problem.x[problem.heads].mean(0)
    radius = np.linalg.norm(problem.x[problem.heads] - centre, axis=1).mean()
    z = np.linalg.solve(np.eye(len(loops)) - 0.7 * spread, problem.x - centre)[problem.tails]
    expected = centre + radius * z / np.linalg.norm(z, axis=1, keepdims=True)
    np.testing.assert_allclose(PageRank(restart=0.3, sweeps=60)(problem), expected, atol=1e-4)


@pytest.mark.parametrize("method", [ALaCarte(), ALaCarte(hops=2), Nonce2Vec(), Dropout(steps=50)])
def test_a_learned_baseline_repairs_noisy_tails(problem, accuracy, method):
    found = method(problem, 0)
    assert accuracy(found) > 0.9
    assert not np.allclose(found, Additive()(problem), atol=0.01)
