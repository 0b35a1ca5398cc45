from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import torch
from torch_geometric.data import Data

import robustopt_graph as rg
from robustopt_graph.propagation import step_of
from robustopt_graph.reduction import structure

PAIRS, VALUES = np.array([[0, 1, 2], [1, 2, 3]]), np.array([1.0, 2.0, 6.0])
MATRIX = sp.coo_array((VALUES, PAIRS), shape=(4, 4))
EXPECTED = (MATRIX + MATRIX.T).toarray() / 3


def read(tmp_path, content, **options):
    (tmp_path / "edges.csv").write_text(content)
    return rg.read_graph(tmp_path / "edges.csv", **options)


@pytest.mark.parametrize(
    "source",
    [
        MATRIX,
        1e300 * (MATRIX + MATRIX.T),
        nx.from_scipy_sparse_array(MATRIX),
        nx.MultiGraph([(0, 1), (1, 2), (1, 2), (2, 3, {"weight": 6})]),
        Data(edge_index=torch.tensor(PAIRS), edge_weight=torch.tensor(VALUES), num_nodes=4),
    ],
)
def test_weights_come_from_every_kind_of_graph_in_any_unit(source):
    graph = rg.as_graph(source)
    np.testing.assert_allclose(graph.weights.toarray(), EXPECTED, rtol=1e-6)
    assert graph.weights.indices.tolist() == graph.adjacency.indices.tolist()
    assert graph.adjacency.data.tolist() == [1] * 6


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("source,target,weight\n0,1,1\n1,2,2\n2,3,6\n", {}),
        ("Weight;Source;Target\n0,5;0;1\n1;1;2\n3;2;3\n", {}),
        ("a,b,weight\n0,1,1\n1,2,1\n1,2,1\n2,3,6\n3,2,6\n0,3,0\n3,3,9\n", {}),
        ("a,b,time,calls\n0,1,9,1\n1,2,8,2\n2,3,7,6\n", {"edge_weights": "Calls"}),
        ("0 1 1\n1 2 2\n2 3 6\n", {"edge_weights": "3"}),
    ],
)
def test_weights_come_from_a_named_column(tmp_path, content, options):
    graph = read(tmp_path, content, **options)
    np.testing.assert_allclose(graph.weights.toarray(), EXPECTED, rtol=1e-6)


def test_weights_come_from_arrays(tmp_path):
    sp.save_npz(tmp_path / "matrix.npz", MATRIX)
    np.savez(tmp_path / "pairs.npz", edge_index=PAIRS, edge_weight=VALUES)
    scipy.io.savemat(tmp_path / "dense.mat", {"network": MATRIX.toarray()})
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(rg.read_graph(path).weights.toarray(), EXPECTED, rtol=1e-6)
        assert rg.read_graph(path, edge_weights="none").weights is None


@pytest.mark.parametrize("header", ["", "a,b,timestamp\n", "a,b,rating\n"])
def test_another_third_column_is_no_weight_and_the_option_is_named(tmp_path, caplog, header):
    graph = read(tmp_path, header + "0,1,5\n1,2,3\n")
    assert graph.weights is None
    assert graph.weighted is graph.adjacency
    assert "--edge-weights" in caplog.text


@pytest.mark.parametrize("bad", ["inf", "nan", "heavy", ""])
def test_a_bad_weight_is_refused_with_its_line(tmp_path, bad):
    content = f"a,b,weight\n0,1,1\n1,2,{bad}\n2,3,2\n"
    with pytest.raises(ValueError, match=r"line 3.*--edge-weights none"):
        read(tmp_path, content)
    assert read(tmp_path, content, edge_weights="none").degree.tolist() == [1, 2, 2, 1]


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_bad_weight_is_refused_with_its_edge(bad):
    with pytest.raises(ValueError, match="from 'b' to 'c' has the weight"):
        rg.as_graph(nx.Graph([("a", "b"), ("b", "c", {"weight": bad})]))


def test_weights_follow_a_change_of_the_edges():
    links = rg.as_graph(np.array([[0, 2], [2, 3]])).adjacency
    weights = replace(rg.as_graph(MATRIX), adjacency=links).weights
    assert sp.triu(weights).todok().items() == {(0, 2): 1, (2, 3): 2}.items()


def test_propagation_follows_the_weights():
    looped = EXPECTED + np.eye(4)
    expected = torch.tensor(looped / np.sqrt(np.outer(looped.sum(0), looped.sum(0)))).float()
    step, x = step_of(rg.as_graph(MATRIX)), torch.eye(4)
    torch.testing.assert_close(step(x), expected)
    torch.testing.assert_close(step.gated(x, lambda cos, _: torch.ones_like(cos))(x), expected)


def test_structure_finds_groups_that_only_the_weights_show():
    group = np.arange(80) % 2
    z = structure(rg.as_graph(sp.csr_array(1 + 9.0 * (group[:, None] == group)))).numpy()
    assert abs(np.corrcoef(z[:, 1], group)[0, 1]) > 0.99
