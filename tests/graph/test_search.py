from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import average_precision_score

import robustopt_graph as rg
from robustopt.cli import main
from robustopt_graph.fewshot.search import pagerank
from robustopt_io.readers.examples import read_examples


@pytest.fixture(scope="module")
def graph(make_graph):
    return rg.as_graph(make_graph(classes=12, size=30)).labelled([None] * 360)


def test_pagerank_agrees_with_networkx():
    club = nx.karate_club_graph()
    club.add_node(34)
    expected = nx.pagerank(club, personalization={0: 1, 34: 1}, tol=1e-10, max_iter=500)
    found = pagerank(rg.as_graph(club), np.array([0, 34]))
    np.testing.assert_allclose(found, list(expected.values()), atol=1e-4)


@pytest.mark.parametrize("featured", [True, False])
def test_search_ranks_the_other_nodes_better_than_pagerank(graph, featured):
    model, leads = rg.fit(graph if featured else replace(graph, features=None)), []
    for kind in range(12):
        examples = kind + 12 * np.arange(3)
        found = model.search(examples)
        assert set(found.node) == set(range(360)) - set(examples)
        assert found.score.is_monotonic_decreasing
        scores = found.score, pagerank(graph, examples)[found.node]
        leads.append([average_precision_score(found.node % 12 == kind, s) for s in scores])
    assert np.subtract(*np.mean(leads, axis=0)) > 0
    pd.testing.assert_frame_equal(model.search(examples, top=5), found[:5])


def test_hubs_come_first_only_for_examples_that_are_hubs():
    graph = rg.as_graph(nx.barabasi_albert_graph(400, 3, seed=0))
    model, by_degree = rg.fit(graph), np.argsort(graph.degree, kind="stable")
    small, large = (model.search(nodes, top=20).node for nodes in (by_degree[:3], by_degree[-3:]))
    assert np.median(graph.degree[small.tolist()]) <= 4
    assert np.median(graph.degree[large.tolist()]) >= 12


@pytest.mark.parametrize(
    ("examples", "top", "message"),
    [([], None, "no examples"), ([999], None, "999"), ("12", None, "a list"), ([1], 0, "top")],
)
def test_a_bad_search_is_refused(graph, examples, top, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rg.fit(graph).search(examples, top)


@pytest.mark.parametrize(
    "content",
    ["007\nNew York\n", "Node\r\n007\r\n\r\nNew York", "label,id\nx,007\nx,New York\n"],
)
def test_examples_are_a_list_or_a_table(tmp_path, content):
    (tmp_path / "e.txt").write_text(content)
    found = read_examples(tmp_path / "e.txt", None, pd.Index(["7", "007", "New York"]))
    assert found.tolist() == ["007", "New York"]


def test_examples_of_several_classes_are_refused(tmp_path):
    (tmp_path / "e.csv").write_text("node,label\n1,yes\n2,no\n")
    with pytest.raises(ValueError, match="--example-column"):
        read_examples(tmp_path / "e.csv", None, pd.Index(["1", "2"]))


def test_the_command_writes_the_best_nodes_under_the_users_ids(graph, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = np.array([f"{node:03}" for node in range(360)])
    np.save("edges.npy", ids[np.stack(graph.adjacency.nonzero())])
    pd.DataFrame(graph.features, ids).add_prefix("f").to_csv("x.csv", index_label="id")
    (tmp_path / "seeds.txt").write_text("012\n024\n")
    line = "search --edges edges.npy --features x.csv --example 000 --examples seeds.txt --top 10"
    assert "file of features" in CliRunner().invoke(main, f"{line} --out x.csv").output
    assert CliRunner().invoke(main, f"{line} --out out.csv").exit_code == 0
    found = pd.read_csv("out.csv", dtype={"node": str})
    assert len(found) == 10
    assert found.node.isin(ids[36::12]).sum() >= 8
