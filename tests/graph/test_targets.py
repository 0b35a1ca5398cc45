"""Directions, signs, numbers, sets, suspects, kinds of node and reasons."""

from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import robustopt_graph as graph
from robustopt.cli import main


def first(values, count):
    return dict(enumerate(np.asarray(values)[:count].tolist()))


def pointing(nodes=300):
    """Every node has six links, and only the class says whether they mostly leave or arrive."""
    rng, y = np.random.default_rng(0), np.arange(nodes) % 2
    edges = np.stack([np.tile(np.arange(nodes), 3), rng.permutation(3 * nodes) % nodes])
    return np.where(y[edges[0]] > y[edges[1]], edges[::-1], edges), y


@pytest.fixture(scope="module")
def data(make_graph):
    return make_graph(classes=4, signal=1.5)


@pytest.fixture(scope="module")
def model(data):
    return graph.fit(data, {})


@pytest.fixture
def run(tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(data.edge_index.T, columns=["source", "target"]).to_csv("edges.csv", index=False)
    pd.DataFrame(data.x).add_prefix("x").to_csv("x.csv", index_label="node")

    def run(line, labels=None, fails=False):
        if labels is not None:
            pd.Series(labels, name="label").to_csv("labels.csv", index_label="node")
            line += " --edges edges.csv --features x.csv --labels labels.csv"
        result = CliRunner().invoke(main, line.split())
        assert bool(result.exit_code) == fails, result.output
        return result.output

    return run


def test_features_are_believed_where_the_links_mislead(make_graph):
    data = make_graph(classes=4, signal=2)
    y = data.y.numpy()
    data.edge_index = make_graph(classes=5, size=48).edge_index
    assert (graph.fit(data, {}).predict(first(y, 12)).label == y[12:]).mean() > 0.9


def test_directions_count_when_asked_for():
    edges, y = pointing()
    plain, directed = (graph.fit(edges, directed=d).predict(first(y, 80)) for d in (False, True))
    assert (plain.label == y[80:]).mean() < 0.65 < 0.85 < (directed.label == y[80:]).mean()


def test_signs_count():
    edges, y = pointing()
    edges = np.random.default_rng(1).permuted(edges, axis=1)
    signed = graph.Graph.of(edges, pd.RangeIndex(300), weights=np.where(np.ptp(y[edges], 0), -1, 1))
    assert (graph.fit(signed).predict(first(y, 150)).label == y[150:]).mean() > 0.85


@given(st.dictionaries(st.tuples(*[st.integers(0, 5)] * 2), st.sampled_from([-1, 1]), min_size=1))
def test_the_relations_hold_every_arc_once_in_each_direction(arcs):
    edges, expected = np.array(list(arcs)).T, np.zeros((6, 6))
    expected[tuple(edges)] = edges[0] != edges[1]
    data = graph.Graph.of(edges, pd.RangeIndex(6), weights=list(arcs.values()), directed=True)
    found = sum(each.toarray() for each in data.relations)
    assert (found == (expected + expected.T if data.is_directed else expected)).all()


def test_reciprocal_links_are_no_duplicates(file, caplog):
    assert graph.read_graph(file("source,target\na,b\nb,a\nb,c\n"), directed=True).is_directed
    assert "duplicate" not in caplog.text


def test_a_stored_model_keeps_its_directions_and_sets(tmp_path):
    edges, y = pointing()
    model = graph.fit(edges, {n: {"ab"[y[n]], "c"} for n in range(80)}, directed=True)
    model.save(tmp_path / "model.safetensors")
    loaded = graph.load(tmp_path / "model.safetensors")
    pd.testing.assert_frame_equal(loaded.predict_proba(), model.predict_proba())


def test_numbers_are_predicted_with_intervals_that_cover(data, model):
    values = 10 * data.y.numpy() + 2 * np.random.default_rng(0).normal(size=240)
    found, truth = model.regress(first(values, 120)), values[120:]
    assert np.mean((found.value - truth) ** 2) < 0.2 * truth.var()
    assert 0.8 < ((found.low <= truth) & (truth <= found.high)).mean() < 0.98
    moved = model.regress(first(1000 * values - 7, 120))
    np.testing.assert_allclose(moved.high, 1000 * found.high - 7, atol=50)


def test_measurements_are_never_classes(model, run):
    counts = np.random.default_rng(0).integers(10**5, size=100)
    with pytest.raises(ValueError, match="Call regress"):
        model.predict(first(counts, 100))
    assert "robustopt regress" in run("classify --out o.csv", counts, fails=True)
    run("regress --out o.csv", counts)
    assert pd.read_csv("o.csv").columns.tolist() == ["node", "value", "low", "high"]


def test_each_label_of_a_set_has_its_own_probability(data, model, run):
    sets = [{"odd"} if c == 1 else {"odd", "high"} if c == 3 else {"even"} for c in data.y.tolist()]
    support = dict(enumerate(sets[:120]))
    chances = model.predict_proba(support)
    assert chances[data.y[120:].numpy() == 3].sum(axis=1).mean() > 1.6
    assert (model.predict(support).label == sets[120:]).mean() > 0.85
    run("classify --multi-label all --out o.csv", ["|".join(each) for each in sets[:120]])
    assert (pd.read_csv("o.csv").label == "high|odd").sum() == pytest.approx(30, abs=5)


def test_wrong_labels_are_the_first_suspects(data, model, run):
    y = data.y.numpy().copy()
    y[:12] = (y[:12] + 1) % 4
    found = model.suspects(first(y, 240))[:12]
    assert (found.node < 12).sum() >= 10
    assert (found.suggested == data.y[found.node.tolist()].numpy()).sum() >= 10
    run("suspects --top 12 --out o.csv", y)
    assert (pd.read_csv("o.csv").node < 12).sum() >= 10


def test_only_the_examples_kind_of_node_is_labelled_or_searched():
    model = graph.fit(nx.bipartite.random_graph(30, 20, 0.2, seed=0))
    assert model.predict({0: "a", 1: "b"}).node.tolist() == list(range(2, 30))
    assert sorted(model.search([30]).node) == list(range(31, 50))


def test_a_reason_names_examples_of_the_label_and_what_decided(data, model):
    y = data.y.numpy()
    found = model.predict(first(y, 20), explain=True)
    assert all(set(y[list(row.examples)]) == {row.label} for row in found.itertuples())
    assert found.evidence.str.contains("features").mean() > 0.8
    linked = graph.fit(data.edge_index).predict(first(y, 20), explain=True)
    assert set(linked.evidence) == {"links"}


def test_a_stored_model_labels_newcomers_from_the_command_line(data, run, file):
    run("fit --out model.safetensors", data.y[:100].numpy())
    with Path("edges.csv").open("a") as edges, Path("x.csv").open("a") as x:
        edges.writelines(f"new,{node}\n" for node in (2, 6, 10))
        x.write(",".join(["new", *map(str, data.x[2].tolist())]) + "\n")
    file("new\n5\n", "nodes.txt")
    graph_now = "--edges edges.csv --features x.csv"
    run(f"predict --model model.safetensors {graph_now} --nodes nodes.txt --explain --out o.csv")
    assert pd.read_csv("o.csv")[["node", "label"]].values.tolist() == [["new", 2], ["5", 1]]


def test_only_a_copy_of_the_measurements_is_kept_out_of_the_features(file):
    table = pd.DataFrame(np.random.default_rng(0).random((50, 2)), columns=["size", "copy"])
    edges = file("source,target\n" + "".join(f"{n},{n + 1}\n" for n in range(49)), "e.csv")
    labels = file(table["copy"].rename("price").to_csv(index_label="node"), "l.csv")
    data = graph.read_graph(edges, features=file(table.to_csv(index_label="node")), labels=labels)
    assert data.feature_names.tolist() == ["size"]
