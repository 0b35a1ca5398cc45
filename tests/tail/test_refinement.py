from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robustopt_graph import Vectors, files
from robustopt_tail import Additive, Refiner, Repair, fit, refine

OBJECTIVES = ["classification", "links"]


@given(
    st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=50),
    st.integers(1, 6),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.sampled_from(OBJECTIVES),
)
def test_only_tails_change_whatever_the_loops_and_duplicates(pairs, max_degree, dtype, objective):
    edges = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T
    x = torch.randn(13, 4, dtype=torch.float64).to(dtype)
    before = x.clone()
    refined = refine(edges, x, max_degree=max_degree, objective=objective)
    others = [{b for p in pairs for a, b in (p, p[::-1]) if a == n != b} for n in range(13)]
    kept = [not 0 < len(near) <= max_degree for near in others]
    assert torch.equal(refined[kept], x[kept])
    assert refined.dtype == dtype and refined.isfinite().all() and torch.equal(x, before)


def test_the_default_repairs_noisy_tails(graph, x, problem, accuracy):
    assert accuracy(x[problem.tails]) < 0.8
    assert accuracy(refine(graph, x)[problem.tails]) > 0.97


def test_the_seed_alone_decides_the_result(graph, x):
    run = partial(refine, graph, x, objective="links")
    state, first = torch.get_rng_state(), run(seed=3)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    with torch.inference_mode():
        np.testing.assert_array_equal(run(seed=3), first)
    assert not np.array_equal(run(seed=4), first)


def test_a_default_dtype_of_float64_changes_nothing_much(graph, x, problem, accuracy, float64):
    assert accuracy(refine(graph, x, objective="classification")[problem.tails]) > 0.97


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_result_follows_the_vectors_scale(graph, x, scale, objective):
    method = Repair(objective=objective)
    scaled = refine(graph, x * np.float32(scale), method=method)
    np.testing.assert_allclose(scaled / scale, refine(graph, x, method=method), atol=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_vectors_that_are_all_zero_stay_so(graph, x, objective):
    assert not refine(graph, 0 * x, objective=objective).any()


def test_mismatched_nodes_are_handled_and_reported(caplog):
    network = nx.star_graph(["hub", *"abcdef"])
    network.add_edges_from([("a", "new"), ("new", "newer"), ("lost", "too")])
    network.add_node("alone")
    ids = pd.Index(["f", "stranger", "alone", "hub", *"edcba"])
    x = np.random.default_rng(0).normal(size=(len(ids), 3))

    found = refine(network, Vectors(ids, x), method=Additive())

    assert found.ids.tolist() == [*ids, "new", "newer"]
    np.testing.assert_array_equal(found.matrix[1:4], x[1:4])
    np.testing.assert_allclose(found.matrix[-2:], x[[-1, -1]], rtol=1e-6)
    for text in (
        "keep their vectors",
        "get one from",
        "left out",
        "pass through, such as 'stranger'",
    ):
        assert text in caplog.text


def test_a_head_without_a_vector_gets_one_in_its_class(graph, x, problem):
    refined = refine(graph, Vectors(graph.ids[1:], x[1:]))
    assert graph.degree[0] > 5 and refined.ids[-1] == "0"
    distances = np.linalg.norm(x[problem.heads] - refined.matrix[-1], axis=1)
    assert graph.y[problem.heads[distances.argmin()]] == graph.y[0]


@pytest.mark.parametrize(
    ("network", "said", "changed"),
    [(nx.complete_graph(8), "no tails", False), (nx.path_graph(8), "no heads", True)],
)
def test_no_tails_or_no_heads_is_said(network, said, changed, caplog):
    x = torch.arange(24.0).reshape(8, 3).square()
    assert (refine(network, x) != x).any(1).tolist() == [changed] * 8
    assert said in caplog.text


@pytest.mark.parametrize(
    ("embeddings", "settings", "message"),
    [
        (np.array([[0.0], [np.nan], [1.0]]), {}, "node '1' holds NaN"),
        (np.array([[0], [np.inf], [1]], np.float16), {}, "node '1' holds NaN"),
        (np.ones((2, 2)), {}, "nodes 0 to 2, but the graph has nodes 0 to 1"),
        (np.ones((3, 2), int), {}, "floats, not int64"),
        (np.ones((3, 5000)), {}, "the limit is 4096"),
        (np.ones((3, 2)), {"max_degree": 0}, "max_degree must be from 1 to 100"),
        (np.ones((3, 2)), {"objective": "link"}, "'classification' or 'links'"),
        (np.ones((3, 2)), {"objective": "links", "method": Additive()}, "not both"),
        (np.ones((3, 2)), {"similarity": "dot"}, "needs the objective 'links'"),
        (np.ones((3, 2)), {"features": np.ones((2, 4))}, "for 3 nodes"),
        (Vectors(pd.Index(["0", "n1", "n2"]), np.ones((3, 2))), {}, r"only 1 of.*'n1'"),
        (Vectors(pd.Index([0, 1, 1]), np.ones((3, 2))), {}, "'1' is given twice"),
        (Vectors(None, np.ones((2, 2))), {}, "no ids"),
    ],
)
def test_bad_input_is_named(embeddings, settings, message):
    with pytest.raises(ValueError, match=message):
        refine(np.array([[0, 1], [1, 2]]), embeddings, **settings)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_loaded_refiner_embeds_a_newcomer_among_its_neighbours(graph, x, objective, tmp_path):
    refiner = fit(graph, x, objective=objective)
    refiner.save(tmp_path / "refiner")
    loaded = Refiner.load(tmp_path / "refiner")

    np.testing.assert_array_equal(loaded.vectors.matrix, refine(graph, x, objective=objective))
    unit = x[:120] / np.linalg.norm(x[:120], axis=1, keepdims=True)
    for label, links in enumerate([[3], [41, 50, 41], range(80, 100)]):
        vector = loaded.embed(links)
        np.testing.assert_array_equal(vector, refiner.embed(map(str, links)))
        assert (unit @ vector).reshape(3, 40).mean(1).argmax() == label
    for links, message in ([], "at least one link"), ([3, "x"], "'x' is not a node"):
        with pytest.raises(ValueError, match=message):
            loaded.embed(links)


def test_a_newer_format_is_refused(tmp_path):
    files.save_arrays(tmp_path / "refiner", "tail refiner", 99, {"x": np.zeros(1)}, {})
    with pytest.raises(ValueError, match="newer robustopt"):
        Refiner.load(tmp_path / "refiner")
