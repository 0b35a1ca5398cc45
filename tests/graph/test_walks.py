from dataclasses import replace

import numpy as np
import pytest
import torch

import robustopt as ro
import robustopt_graph as graph


@pytest.fixture(scope="module")
def digits():
    return graph.as_graph(graph.load_dataset("digits"))


def test_training_tasks_read_no_label(digits):
    shuffled = replace(digits, y=np.random.default_rng(0).permutation(digits.y))
    drawn = [
        graph.WalkEpisodes().split(each).train(8, np.random.default_rng(0))
        for each in (digits, shuffled)
    ]
    torch.testing.assert_close(*map(vars, drawn))


def test_a_query_lies_within_a_walk_of_its_example_and_no_isolated_node_is_drawn():
    path = graph.as_graph(np.stack([np.arange(49), np.arange(1, 50)]), num_nodes=90)
    tasks = graph.WalkEpisodes(ways=3, length=4).label_free(path)(200, np.random.default_rng(0))
    steps = (tasks.query_x - tasks.support_x.gather(1, tasks.query_y)).abs()
    assert steps.max() == 4
    assert tasks.support_x.max() < 50


def test_mixed_tasks_take_their_share_from_the_training_classes(digits):
    sampler = graph.WalkEpisodes(labelled=0.5, train_classes=[0, 1], test_classes=[8, 9])
    split = sampler.split(digits)
    known = (digits.y[split.train(400, np.random.default_rng(0)).support_x] < 2).all(1)
    assert 0.45 < known.mean() < 0.6
    assert not split.shared


@pytest.mark.parametrize("backbone", [graph.SGC(), graph.GraphSAGE(), graph.GCN()], ids=repr)
def test_walks_teach_every_backbone_to_adapt(digits, backbone):
    method = ro.Method(
        learner=lambda model: ro.MAML(model, 0.5),
        adaptation={"adversary": None},
        sharpness={"probability": 0},
        training=ro.Training(steps=80, tasks=16, lr=0.01),
    )
    rows = {"untrained": method.ablations()["untrained"], "trained": method}
    report = ro.compare(digits, backbone, graph.WalkEpisodes(max_splits=10), rows, episodes=20)
    assert len({id(learner) for learner in report.learners["trained"]}) == 1
    assert report.results()[1]["gain"] > 1
