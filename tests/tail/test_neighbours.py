import networkx as nx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from robustopt_graph import as_graph
from robustopt_tail import neighbours

networks = st.builds(
    nx.gnm_random_graph, st.integers(2, 14), st.integers(0, 50), st.integers(0, 99)
)


@given(networks, st.integers(1, 6))
def test_a_sample_holds_as_many_distinct_neighbours_as_it_can(network, count):
    links, rng = as_graph(network).adjacency, np.random.default_rng(0)
    rows = neighbours.sample(links, np.arange(len(network)), count, rng)
    for node, row in enumerate(rows):
        size = min(count, network.degree[node])
        assert len(set(row[:size]) & set(network[node])) == size
        assert (row[size:] == neighbours.NONE).all()


def test_every_neighbour_is_as_likely_to_be_sampled():
    links = as_graph(nx.star_graph(9)).adjacency
    rows = neighbours.sample(links, np.zeros(3000, int), 4, np.random.default_rng(0))
    assert chisquare(np.bincount(rows.ravel())[1:]).pvalue > 0.01


@given(networks)
def test_filling_reaches_exactly_the_component_of_a_known_node(network):
    x, known = np.arange(1, len(network) + 1, dtype="f4")[:, None], np.arange(len(network)) == 0
    found, reached = neighbours.filled(as_graph(network).adjacency, x, known)
    assert set(np.flatnonzero(reached)) == nx.node_connected_component(network, 0)
    np.testing.assert_allclose(found[:, 0], reached)
