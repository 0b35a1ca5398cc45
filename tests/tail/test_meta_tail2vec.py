from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import robustopt as ro
from robustopt_graph import as_graph
from robustopt_tail import LocalityTasks, MetaTail2Vec, Problem, TailRegressor, refine

SMALL = MetaTail2Vec(
    regressor=TailRegressor(hidden=32),
    sampler=LocalityTasks(fanout=(8, 3)),
    training=ro.Training(steps=80, tasks=4, lr=0.02, validate_every=40, validation_tasks=16),
)


@given(st.integers(0, 999), st.booleans())
def test_a_target_is_in_no_input_and_no_support_set(seed, random_support):
    network = nx.gnm_random_graph(14, 45, seed)
    network.add_edges_from((node, node) for node in network)
    # With one-hot vectors, a mean shows exactly which nodes are in it.
    problem = Problem(as_graph(network).adjacency, np.eye(14, dtype="f4"))
    nodes = np.flatnonzero(problem.degree)
    sampler = LocalityTasks(random_support=random_support)
    for node, task in zip(
        nodes, sampler.tasks(problem, nodes, np.random.default_rng(seed)), strict=True
    ):
        assert task.query_y[0, node] == 1
        assert not torch.cat([task.support_x, task.support_y, task.query_x])[:, node].any()
        assert not (task.support_x * task.support_y).any()


def test_the_query_sees_the_two_hops_through_the_links_that_are_kept():
    network = nx.gnm_random_graph(40, 140, 0)
    problem = Problem(as_graph(network).adjacency, np.eye(40, dtype="f4"))
    tasks = LocalityTasks().tasks(problem, np.arange(40), np.random.default_rng(0))
    for node, task in enumerate(tasks):
        kept = set(task.support_y.argmax(1).tolist())
        assert len(kept & set(network[node])) == len(task.support_y) == min(5, len(network[node]))
        seen = sorted(kept.union(*(network[other] for other in kept)) - {node})
        np.testing.assert_allclose(task.query_x[0], problem.x[seen].mean(0), atol=1e-6)


def test_the_backbone_and_the_sampler_conform(graph, x):
    data, sampler = replace(graph, features=x), ro.build("samplers", "locality-tasks")
    ro.testing.check_backbone(ro.build("backbones", "tail-regressor"), sampler, data)
    split = sampler.splits(data, np.random.default_rng(0))[0]
    train, validation, test = (
        set(source(300, np.random.default_rng(0)).query_y[:, 0, 0].tolist())
        for source in (split.train, split.validation, split.test)
    )
    assert not train & validation and not (train | validation) & test


def test_the_method_and_each_variant_repair_tails_in_their_own_way(problem, accuracy):
    variants = [SMALL, *SMALL.ablations().values()]
    variants.append(SMALL.replace(adaptation={"adversary": ro.Wasserstein(), "steps": 2}))
    variants.append(SMALL.replace(sharpness={"probability": 0.3}))
    found = [variant(problem, 0) for variant in variants]
    assert min(map(accuracy, found)) > 0.9
    assert len({tails.tobytes() for tails in found}) == len(variants)


def test_too_few_heads_are_refused():
    with pytest.raises(ValueError, match="needs 10 heads"):
        refine(nx.star_graph(8), torch.randn(9, 4), method=SMALL)


def test_held_out_heads_reject_an_inner_rate_that_diverges(problem):
    method = MetaTail2Vec(regressor=TailRegressor(hidden=8))
    assert method.tuned(problem, rates=(30.0, 0.01), steps=0).inner_lr < 1


def test_the_search_for_a_rate_goes_past_the_ends_of_its_range(problem):
    method = MetaTail2Vec(regressor=TailRegressor(hidden=8))
    low, high = (method.tuned(problem, rates=[r], steps=0).inner_lr for r in (4.0**-5, 4.0**3))
    assert 4.0**-5 < low <= high < 4.0**3
