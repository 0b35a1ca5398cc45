import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

import robustopt_graph as graph
from robustopt_graph.defence import Defence
from robustopt_graph.fewshot import experts
from robustopt_graph.fewshot.spaces import Spaces

SUPPORT = {4: "fraud", 5: "ok"}
QUERIES = [node for node in range(6, 360) if node % 6 >= 4]
TRUTH = np.array([SUPPORT[node % 6] for node in QUERIES])


def hidden(data, first_new=4):
    data = data.clone()
    data.y[data.y >= first_new] = -1
    return data


@pytest.fixture(scope="module")
def model(make_graph):
    return graph.fit(hidden(make_graph()))


def test_new_classes_are_labelled_from_one_example_each(model):
    table = model.predict(SUPPORT)
    assert list(table) == ["node", "label", "confidence"]
    assert table.node.tolist() == QUERIES
    assert (table.label == TRUTH).mean() > 0.9
    assert table.confidence.between(0.5, 1).all()


def test_a_prediction_depends_on_no_other_query_and_on_no_order(model):
    whole = model.predict(SUPPORT).set_index("node")
    some = model.predict(dict(reversed(SUPPORT.items())), nodes=[23, 10, 23])
    pd.testing.assert_frame_equal(some, whole.loc[[23, 10, 23]].reset_index(), atol=1e-5)


def test_examples_keep_their_labels_of_any_type(model):
    table = model.predict({4: ("a", 1), 10: ("a", 1), 5: -1, 0: 2.5}, nodes=[5, 4, 0, 17])
    assert table.label.tolist() == [-1, ("a", 1), 2.5, -1]
    assert table.confidence.tolist()[:3] == [1, 1, 1]


def test_one_new_class_competes_with_the_known_ones(model):
    table = model.predict({4: "new", 10: "new"}, nodes=range(16, 360, 6))
    assert (table.label == "new").mean() > 0.7
    assert len(model.examples({4: "new"})[2]) == 5


@pytest.mark.parametrize("change", ["no features", "no classes", "sparse", "other units"])
def test_it_works_on_whatever_the_graph_has(make_graph, change):
    data = hidden(make_graph(), 0 if change == "no classes" else 4)
    data.num_nodes = 360
    if change == "no features":
        data.x = None
    elif change == "sparse":
        data.x = (data.x > 1.5).float().to_sparse()
    elif change == "other units":
        data.x = data.x * torch.logspace(-4, 4, 24) + 100
    support = {node: SUPPORT[node % 6] for node in (4, 5, *QUERIES[:4])}
    assert (graph.fit(data).predict(support, QUERIES).label == TRUTH).mean() > 0.85


def test_transduction_does_not_assume_balanced_queries(model):
    queries = QUERIES[::2] + QUERIES[1:12:2]
    table = model.predict(SUPPORT, queries, transductive=True)
    assert (table.label == [SUPPORT[node % 6] for node in queries]).mean() > 0.9


def test_confidence_is_as_high_as_accuracy_on_a_hard_graph(make_graph):
    data, rng = make_graph(classes=12, signal=0.25), np.random.default_rng(0)
    data.edge_index = data.edge_index[:, ::3]
    model, right, confidence = graph.fit(hidden(data, 6)), [], []
    for _ in range(150):
        classes = rng.choice(range(6, 12), 2, replace=False)
        nodes = rng.permutation(60)[:11, None] * 12 + classes
        table = model.predict(dict(zip(nodes[0], classes, strict=True)), nodes[1:].ravel())
        right += list(table.label == table.node % 12)
        confidence += list(table.confidence)
    assert 0.55 < np.mean(right) < 0.9
    assert abs(np.mean(confidence) - np.mean(right)) < 0.05


def test_coin_flips_get_little_confidence(make_graph):
    model, rng = graph.fit(hidden(make_graph(), 0)), np.random.default_rng(0)
    for shots in 10, 50:
        supports = (rng.permutation(360)[: 2 * shots] for _ in range(6))
        tables = [model.predict(pd.Series([0, 1] * shots, nodes)) for nodes in supports]
        assert pd.concat(tables).confidence.mean() < 0.6


def test_the_graph_tells_a_class_is_rare_unless_it_is_known_to_hold_other_classes():
    rng = np.random.default_rng(0)
    y = (np.arange(2000) % 10 == 0).astype(int)
    x = rng.normal(size=(2000, 3)) + y[:, None] * [1.5, 0, 0]
    data = graph.as_graph(rng.integers(2000, size=(2, 8000)), 2000, features=x)
    examples = np.r_[np.flatnonzero(y)[:30], np.flatnonzero(1 - y)[:30]]
    alone, among_others = (
        graph.fit(data, known).predict(pd.Series(y[examples], examples)).label.mean()
        for known in (None, {1999: "other"})
    )
    assert 0.1 < alone < among_others - 0.04, (alone, among_others)


def test_probabilities_sum_to_one_and_agree_with_the_labels(model):
    chances, table = model.predict_proba(SUPPORT, range(20)), model.predict(SUPPORT, range(20))
    assert list(chances) == ["fraud", "ok"]
    assert chances.index.tolist() == table.node.tolist()
    assert chances.idxmax(axis=1).tolist() == table.label.tolist()
    np.testing.assert_allclose(chances.sum(axis=1), 1, rtol=1e-5)
    assert chances.loc[4].tolist() == [1, 0]


def test_new_classes_leave_the_known_classes_their_nodes(make_graph):
    data = hidden(make_graph())
    data.y[180:] = -1
    support = {node: node % 6 for node in (4, 5, *QUERIES[:4])}
    table = graph.fit(data).predict(support, with_known=True)
    recall = (table.label == table.node % 6).groupby(table.node % 6).mean()
    assert recall.min() > 0.6


def test_labels_spread_over_links_that_the_features_know_nothing_of():
    rng, y = np.random.default_rng(0), np.arange(1200) // 6 % 2
    pairs = np.array([(a, b) for a in range(6) for b in range(a)]).T
    edges = (pairs[:, None] + np.arange(0, 1200, 6)[:, None]).reshape(2, -1)
    data = graph.Graph.of(edges, pd.RangeIndex(1200), rng.normal(size=(1200, 4)))
    table = graph.fit(data).predict(pd.Series(y)[::3])
    assert (table.label == y[table.node]).mean() > 0.97


def test_labels_of_too_many_classes_for_a_column_each_still_spread(make_graph, monkeypatch):
    data = graph.as_graph(make_graph(classes=200, size=20, signal=0))
    spaces, examples, queries = Spaces(data, Defence.of()), np.arange(2000), np.arange(2000, 4000)

    def accuracy():
        scores = experts.spreading(spaces, examples, data.y[examples])(queries)
        return np.mean(scores.argmax(1).numpy() == data.y[queries])

    exact = accuracy()
    monkeypatch.setattr(experts, "MOST_CELLS", 64 * len(data))
    assert exact - 0.05 < accuracy() != exact > 0.9


def test_links_that_cross_classes_count_too():
    rng, y = np.random.default_rng(0), np.arange(900) % 3
    source = np.arange(900).repeat(2)
    edges = np.stack([source, 3 * rng.integers(300, size=1800) + (source + 1) % 3])
    table = graph.fit(edges).predict(pd.Series(y)[:600])
    assert (table.label == y[table.node]).mean() > 0.8


def test_one_more_example_never_changes_much_how_many_nodes_are_flagged(make_graph):
    model = graph.fit(hidden(make_graph(), 0))
    others = [node for node in range(360) if node % 6]
    supports = ({0: "a", 6: "a", 12: "a"} | dict.fromkeys(others[:n], "b") for n in range(30, 42))
    flagged = np.array([model.predict_proba(each).a.sum() for each in supports])
    assert np.abs(np.diff(np.log(flagged))).max() < np.log(1.4)


def test_an_estimate_for_some_classes_says_so_and_shows_each_recall(model):
    support = {node: SUPPORT[node % 6] for node in QUERIES[:12]}
    found = model.estimate(support)
    assert (found.majority, list(found.recall)) == (50, ["fraud", "ok"])
    assert "among nodes of these 2 classes only" in str(found)
    assert "Recall" in str(found)


def test_an_estimate_names_a_class_that_it_could_not_test(make_graph):
    data = make_graph()
    data.y[30:] = -1
    found = graph.fit(hidden(data)).estimate(SUPPORT, with_known=True)
    assert not found.partial
    assert "fraud not measured, ok not measured" in str(found)


def test_a_saved_model_keeps_the_weights_of_its_edges(make_graph, tmp_path):
    data = hidden(make_graph(), 0)
    data.edge_weight = 1.0 + torch.arange(data.num_edges) % 7
    model = graph.fit(data)
    model.save(tmp_path / "model")
    loaded = graph.load(tmp_path / "model")
    assert (loaded.graph.weights != model.graph.weights).nnz == 0
    pd.testing.assert_frame_equal(loaded.predict(SUPPORT), model.predict(SUPPORT))


def test_many_labels_find_a_rule_that_class_means_miss_and_a_rare_class_survives():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 60))
    x[:, :50] = rng.normal(size=(1500, 45)) @ rng.normal(size=(45, 50))
    y = (x[:, -1] > 0).astype(int)
    x[:20, :10], y[:20] = x[:20, :10] + 40, 2
    data = graph.Graph.of(np.empty((2, 0), int), pd.RangeIndex(1500), x)
    table = graph.fit(data).predict({node: y[node] for node in range(18, 1200)})
    right = table.label == y[table.node]
    assert right[table.node >= 1200].mean() > 0.88
    assert right[table.node < 18].mean() > 0.8


def test_the_estimate_is_chance_when_the_labels_are_noise(make_graph):
    data = make_graph(classes=2, size=200)
    data.y = data.y[torch.randperm(400)]
    found = graph.fit(data).estimate()
    assert found.low < 50 < found.high


def test_networkx_and_scipy_give_what_a_data_gives(make_graph):
    data = hidden(make_graph())
    data.x, data.y[24:] = None, -1
    data.num_nodes = 360
    expected = graph.fit(data).predict(SUPPORT)
    labels = {node: int(y) for node, y in enumerate(data.y) if y >= 0}
    matrix = sp.coo_array((np.ones(data.num_edges), data.edge_index.numpy()), (360, 360))
    for source in matrix, nx.from_scipy_sparse_array(matrix):
        found = graph.fit(source, labels).predict(SUPPORT)
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)


def test_a_saved_model_predicts_the_same_and_also_on_a_grown_graph(make_graph, model, tmp_path):
    model.save(tmp_path / "model")
    loaded = graph.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.predict(SUPPORT), model.predict(SUPPORT))
    grown = make_graph()
    grown.x = torch.cat([grown.x, grown.x[[10, 11]]])
    links = torch.tensor([[360, 360, 361, 361], [16, 22, 17, 23]])
    grown.edge_index, grown.y = torch.cat([grown.edge_index, links], 1), None
    table = loaded.on(grown).predict(SUPPORT)
    assert table.node.tolist() == [*QUERIES, 360, 361]
    assert table.label.tolist()[-2:] == ["fraud", "ok"]


def test_a_truncated_model_is_named(model, tmp_path):
    model.save(path := tmp_path / "model")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        graph.load(path)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fitting_is_repeatable_and_leaves_the_global_generator_alone(make_graph, model, mode):
    before = torch.get_rng_state()
    with mode():
        again = graph.fit(hidden(make_graph())).predict(SUPPORT)
    pd.testing.assert_frame_equal(again, model.predict(SUPPORT))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("support", "message"),
    [
        ({4: "a", 999: "b"}, "999"),
        ({}, "empty"),
        (pd.Series(["a", "b"], [4, 4]), "both 'a' and 'b'"),
    ],
)
def test_a_bad_support_set_is_named(model, support, message):
    with pytest.raises(ValueError, match=message):
        model.predict(support)


@pytest.mark.parametrize("edges", [[[0], [1]], [[0, 1], [0, 1]]])
def test_a_graph_with_hardly_anything_in_it_still_gets_an_answer(edges):
    data = graph.as_graph(np.array(edges), num_nodes=3)
    assert graph.fit(data).predict({0: "a", 1: "b"}).confidence.between(0.5, 1).all()
