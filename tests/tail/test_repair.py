from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import robustopt_tail as tail
from robustopt_graph import Vectors, as_graph
from robustopt_tail import neighbours
from robustopt_tail.geometry import unit
from robustopt_tail.promises import Promises
from robustopt_tail.ranking import choice
from robustopt_tail.ranking.closure import closure
from robustopt_tail.smoothing.estimate import restored

OBJECTIVES = ["classification", "links"]


@pytest.fixture
def words(graph):
    """Sixty flags, of which each class favours twenty."""
    chances = np.where(np.arange(60) % 3 == graph.y[:, None], 0.5, 0.03)
    return (np.random.default_rng(2).random(chances.shape) < chances).astype(np.float32)


def test_vectors_that_ignore_the_links_come_back_bit_for_bit(graph, caplog):
    x = np.random.default_rng(0).normal(size=(len(graph), 32))
    refiner = tail.fit(graph, x)
    np.testing.assert_array_equal(refiner.vectors.matrix, x)
    assert refiner.decision["move"] == 0 and "Tails do not move" in caplog.text


def test_tails_move_farther_the_better_links_predict_vectors(graph):
    noise, signal = np.random.default_rng(0).normal(size=(len(graph), 32)), np.eye(32)[graph.y]
    moves = [tail.fit(graph, noise + size * signal).decision["move"] for size in (0, 2.5, 10)]
    assert moves[0] == 0 < moves[1] < moves[2] == 1


def test_tails_stay_in_the_part_of_a_graph_whose_links_say_nothing(graph):
    rng, size = np.random.default_rng(0), len(graph)
    x = rng.normal(size=(size, 32)) + 10 * np.eye(32)[graph.y]
    x, links = np.vstack([x, rng.permutation(x)]), sp.block_diag([graph.adjacency] * 2)
    tails = (graph.degree > 0) & (graph.degree <= 5)
    errors = tail.refine(links, x) - x
    ordered, shuffled = (np.linalg.norm(half[tails], axis=1) for half in np.split(errors, 2))
    assert np.median(shuffled) == 0 and shuffled.mean() < 0.5 * ordered.mean()


def test_long_tails_do_not_carry_each_other_past_the_heads(graph):
    x = np.random.default_rng(0).normal(size=(len(graph), 32)) + 10 * np.eye(32)[graph.y]
    heads = graph.degree > 5
    x -= x[heads].mean(0)
    x[~heads] *= 3
    refiner = tail.fit(graph, x)
    length = np.linalg.norm(refiner.embed(np.flatnonzero(~heads & (graph.degree > 0))[:1]))
    assert length < 1.3 * np.linalg.norm(x[heads], axis=1).mean()


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(("order", "signed"), [(2, True), (2, False), (1, False)])
def test_length_sum_and_sign_are_kept(graph, x, words, objective, order, signed):
    x = x if signed else x.clip(0) + np.float32(1e-3)
    x = 3 * x / np.linalg.norm(x, order, axis=1, keepdims=True)
    refiner = tail.fit(graph, x, features=words, objective=objective)
    found = np.vstack(
        [refiner.vectors.matrix, refiner.embed([3]), refiner.embed(features=words[0])]
    )
    np.testing.assert_allclose(np.linalg.norm(found, order, axis=1), 3, rtol=1e-5)
    assert (found < 0).any() == signed and found.dtype == x.dtype


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_the_links_objective_ranks_held_out_links_best(graph, similarity):
    methods = {
        "mean": tail.Additive(),
        "links": tail.Repair(objective="links", similarity=similarity),
    }
    base = tail.DeepWalk(width=16, walks=4, negatives=5)
    report = tail.compare(
        tail.Benchmark.of(graph), base, methods, task="links", similarity=similarity, seeds=[0, 1]
    )
    base, mean, links = (row["MRR"] for row in report.results())
    assert links > max(base, mean)


def test_closure_is_the_share_of_two_step_walks_that_end_among_the_best_ranked():
    # Node 0 hangs on a hub with 20 other leaves, which lie nearer to it than any other node.
    links = as_graph(nx.disjoint_union(nx.star_graph([1, 0, *range(2, 22)]), nx.path_graph(30)))
    leaf, x = (
        np.flatnonzero(links.degree == 1)[:1],
        np.eye(2, dtype=np.float32)[[0] * 22 + [1] * 30],
    )
    problem = tail.Problem(links.adjacency, x)
    assert closure(problem, x, leaf, "cosine") == pytest.approx(100 * 10 / 20)
    x[leaf] = x[-1]
    assert closure(problem, x, leaf, "cosine") == 0


def test_a_turn_that_would_open_triangles_is_not_taken():
    links = as_graph(nx.connected_watts_strogatz_graph(600, 4, 0.05, seed=0))
    rng, walked = np.random.default_rng(0), tail.DeepWalk(width=32)(links)
    noisy = walked + 0.5 * walked.std() * rng.normal(size=walked.shape).astype("f4")

    def chosen(x, turned):
        problem = tail.Problem(links.adjacency, x)
        return choice.choose(problem, unit(turned[problem.tails]), "cosine", Promises(), rng)[0]

    assert chosen(noisy, walked) == choice.USUAL != chosen(noisy, rng.permutation(walked))
    assert chosen(walked, walked) == choice.UNTOUCHED


def test_held_out_links_choose_only_for_vectors_that_were_not_made_from_them(graph, x):
    assert tail.fit(graph, x, objective="links").decision["held_out_links"] >= 50
    walked = tail.fit(graph, tail.DeepWalk(width=16, walks=4)(graph), objective="links")
    assert walked.decision["held_out_links"] == 0


def test_untouched_vectors_win_when_turning_only_harms(problem, monkeypatch):
    scores = iter([50.0] + [10.0] * 7)
    measures = "hits@10", "recall@20", "MRR"
    monkeypatch.setattr(
        tail.HeldOutLinks, "score", lambda *_: dict.fromkeys(measures, next(scores))
    )
    fitted, tails = tail.Repair(objective="links").fit(problem, 0)
    assert fitted.decision["chosen"] == choice.UNTOUCHED
    np.testing.assert_array_equal(tails, problem.x[problem.tails])


def test_users_and_items_are_told_apart_and_rank_only_each_other(graph):
    shop = as_graph(nx.bipartite.random_graph(30, 20, 0.2, seed=0))
    sides = neighbours.sides(shop.adjacency)
    assert set(sides[:30] * sides[30]) <= {-1, 0} and set(sides[30:] * sides[30]) == {1}
    assert not neighbours.sides(graph.adjacency).any()
    held = tail.HeldOutLinks.of(shop, np.random.default_rng(0))
    users = held.queries < 30
    assert held.each(np.ones((50, 2)))["recall@20"][users].mean() == 100


def test_a_tail_moves_towards_the_class_that_its_features_name(x, words, problem):
    nodes, swapped = np.arange(120, 210, 3), words.copy()
    swapped[nodes] = words[nodes + 1]
    before, after = (
        tail.Repair()(replace(problem, features=sp.csr_array(table))) for table in (words, swapped)
    )
    shift = (after - before)[np.isin(problem.tails, nodes)]
    assert (shift @ (x[40:80].mean(0) - x[:40].mean(0)) > 0).mean() > 0.9


def test_features_of_noise_get_no_weight(graph, x):
    noise = np.random.default_rng(0).normal(size=(len(graph), 20))
    refiner = tail.fit(graph, x, features=noise)
    assert refiner.decision["feature_weight"] == 0
    np.testing.assert_allclose(refiner.vectors.matrix, tail.refine(graph, x), atol=1e-5)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_newcomer_comes_with_features_links_or_both(graph, x, words, objective, tmp_path):
    refiner = tail.fit(graph, x, features=words, objective=objective)
    refiner.save(tmp_path / "refiner")
    loaded, means = tail.Refiner.load(tmp_path / "refiner"), x[:120].reshape(3, 40, -1).mean(1)
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    assert loaded.decision == refiner.decision
    for label in range(3):
        links, row = [40 * label + 3], (np.arange(60) % 3 == label)
        for given in {"links": links}, {"features": row}, {"links": links, "features": row}:
            np.testing.assert_array_equal(loaded.embed(**given), refiner.embed(**given))
            assert (means @ loaded.embed(**given)).argmax() == label
    refused = {"60 numbers": np.ones(3), "NaN": np.full(60, np.nan), "all 0": np.zeros(60)}
    for message, bad in refused.items():
        with pytest.raises(ValueError, match=message):
            loaded.embed(features=bad)
    with pytest.raises(ValueError, match="fitted without features"):
        tail.fit(graph, x).embed(features=words[0])


def test_a_raw_table_gives_a_vector_to_a_node_with_no_link(graph, x):
    network = nx.from_scipy_sparse_array(graph.adjacency)
    network.add_node(210)
    table = pd.DataFrame({"team": np.array(["red", "green", "blue"])[[*graph.y, 1]], "one": 1.0})
    found = tail.refine(network, Vectors(graph.ids, x), features=table)
    assert found.ids[-1] == "210"
    assert graph.y[np.linalg.norm(x[:120] - found.matrix[-1], axis=1).argmin()] == 1


def test_restoration_lifts_the_direction_that_smoothing_damps():
    sharp = np.random.default_rng(0).normal(size=(500, 3)).astype("f4")
    gains = restored(np.eye(3), sharp * np.float32([1, 1, 0.4]), sharp).diagonal()
    assert gains[2] > 1.2 * gains[:2].max()


def test_the_features_that_made_the_vectors_add_nothing(graph, words):
    x = words @ np.random.default_rng(0).normal(size=(60, 64)).astype("f4")
    np.testing.assert_array_equal(tail.refine(graph, x, features=words), tail.refine(graph, x))


def test_a_slight_slope_on_few_heads_moves_nothing(graph):
    x = np.random.default_rng(0).normal(size=(len(graph), 32)) + 1.9 * np.eye(32)[graph.y]
    many, few = (tail.fit(graph, x, max_degree=degree).decision for degree in (5, 17))
    assert few["move"] == 0 < many["move"]
