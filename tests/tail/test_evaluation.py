import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, jaccard_score
from sklearn.multiclass import OneVsRestClassifier

import robustopt as ro
import robustopt_tail as tail
from robustopt_graph import as_graph


@given(st.integers(0, 999))
def test_held_out_links_are_gone_and_rivals_are_true_strangers(seed):
    network = nx.gnm_random_graph(30, 60, seed)
    whole = as_graph(network)
    held = tail.HeldOutLinks.of(whole, np.random.default_rng(seed))
    left = nx.from_scipy_sparse_array(held.graph.adjacency)
    assert left.number_of_edges() == 60 - len(held.queries)
    assert set(nx.isolates(left)) == set(nx.isolates(network))
    for query, answer, rivals in zip(
        held.queries, held.answers, held.rivals.swapaxes(0, 1), strict=True
    ):
        assert 2 <= network.degree[query] <= 6
        assert network.has_edge(query, answer) and not left.has_edge(answer, query)
        assert not set(rivals.ravel()) & {query, *network[query]}


def test_the_ranker_depends_on_the_query_and_a_tie_loses(graph):
    rivals = np.array([[[2, 3, 3, 3, 3], [1, 1, 0, 0, 0]]])
    held = tail.HeldOutLinks(graph, np.array([0, 3]), np.array([1, 2]), rivals)
    angles = np.array([0, 0.5, 0.3, 1.5])
    x = np.stack([np.cos(angles), np.sin(angles)], axis=1) * [[1], [9], [1], [2]]
    x = np.pad(x, [(0, len(graph) - 4), (0, 0)])
    assert held.score(x)["MRR"] == pytest.approx(100 * (1 / 2 + 1 / 3) / 2)
    assert held.score(x)["Hit@1"] == 0
    assert held.score(x, "dot")["Hit@1"] == 50
    tied = held.score(np.ones_like(x))
    assert tied == pytest.approx({"MRR": 100 / 6, "Hit@1": 0, "hits@10": 0, "recall@20": 0})


def test_ranks_among_all_nodes_skip_known_neighbours(graph, x):
    held = tail.HeldOutLinks.of(graph, np.random.default_rng(0))
    left, found = nx.from_scipy_sparse_array(held.graph.adjacency), held.each(x, "dot")
    for place, (query, answer) in enumerate(zip(held.queries, held.answers, strict=True)):
        best = [n for n in np.argsort(-x @ x[query]) if n != query and n not in left[query]]
        assert found["hits@10"][place] == 100 * (answer in best[:10])
        assert found["recall@20"][place] == 100 * (answer in best[:20])


def test_multi_label_scores_match_scikit_learn(x):
    labels = x[:, :4] + np.random.default_rng(0).normal(size=(len(x), 4)) > 1
    train, test = np.array_split(np.flatnonzero(labels.any(1)), 2)
    model = OneVsRestClassifier(LogisticRegression()).fit(x[train], labels[train])
    rows = zip(model.predict_proba(x[test]), labels[test].sum(1), strict=True)
    chosen = [row >= np.sort(row)[-count] for row, count in rows]
    assert tail.score_classes(x, labels, train, test) == pytest.approx(
        {
            "accuracy": 100 * jaccard_score(labels[test], chosen, average="samples"),
            "micro-F1": 100 * f1_score(labels[test], chosen, average="micro"),
        }
    )
    with pytest.raises(ValueError, match="both"):
        tail.score_classes(x, labels, train, train)


def test_a_comparison_is_paired_and_its_cache_changes_nothing(graph, tmp_path):
    benchmark, base = tail.Benchmark.of(graph, np.arange(150, 210)), tail.DeepWalk(width=4, walks=1)
    methods = {"same": lambda problem, seed: problem.x[problem.tails], "mean": tail.Additive()}
    fresh, _, cached = (
        tail.compare(benchmark, base, methods, seeds=[0, 1], cache=cache).results()
        for cache in (None, tmp_path, tmp_path)
    )
    assert fresh == cached and len(list(tmp_path.iterdir())) == 2
    assert fresh[1]["gain"] == fresh[1]["gain_ci95"] == 0 != fresh[2]["gain"]


def test_the_picture_moves_solid_tails_among_hollow_heads(graph, x, problem, tmp_path):
    after = problem.with_tails(tail.Additive()(problem))
    figure = tail.plot_refinement(graph, x, after, tmp_path / "picture.png")
    (heads, old), (same, new) = (panel.collections for panel in figure.axes)
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    assert len(heads.get_facecolors()) == 0 and len(new.get_facecolors()) == len(problem.tails)
    np.testing.assert_array_equal(heads.get_offsets(), same.get_offsets())
    assert not np.array_equal(old.get_offsets(), new.get_offsets())


@pytest.mark.parametrize(
    ("name", "nodes", "edges", "classes"),
    [
        ("wiki", 2405, 11596, 17),
        ("email", 1005, 16064, 42),
        ("dblp", 51264, 127968, 60),
        ("blogcatalog-multilabel", 10312, 333983, 39),
    ],
)
def test_a_benchmark_has_its_known_size(data_folder, name, nodes, edges, classes):
    found = tail.load_benchmark(name)
    assert (found.labels.shape, found.graph.adjacency.nnz) == ((nodes, classes), 2 * edges)
    assert found.labels.any(1).all()


def test_the_table_shows_paired_gains_and_the_lead_over_the_best_other_row():
    rows = {"Base": [10, 20], "mean": [12, 22], "ours": [15, 25]}
    scores = {name: np.array(row, float)[:, None] for name, row in rows.items()}
    report = ro.Report({name: {"accuracy": v, "micro-F1": v} for name, v in scores.items()})
    assert tail.gains_table(report, rival="ours").splitlines()[3:] == [
        "| mean | +2.0 ± 0.0 |",
        "| ours | +5.0 ± 0.0 |",
        "| ours over the best above it | +3.0 ± 0.0 |",
    ]
