import numpy as np
import pytest
import torch

import robustopt as ro
import robustopt_graph as graph
from robustopt_graph.evaluation.attacks import Attacker, flipped
from robustopt_graph.prototypes import soft_error


def test_random_flips_change_the_stated_share_of_edges(make_graph):
    clean = graph.as_graph(make_graph())
    changes = (flipped(clean, 0.25, 0).adjacency - clean.adjacency).data / clean.adjacency.nnz
    assert changes.clip(min=0).sum() == pytest.approx(0.125, abs=0.01)
    assert changes.clip(max=0).sum() == pytest.approx(-0.125, abs=0.01)


@pytest.mark.parametrize("backbone", [graph.Smoothed(hops=2), graph.HopMix()], ids=repr)
@pytest.mark.parametrize(("attack", "size"), [("features", 0.2), ("edges", 0.1)])
def test_attacks_through_the_propagation_beat_random_flips(make_graph, backbone, attack, size):
    data = graph.as_graph(make_graph(signal=0.4))
    tasks = graph.Episodes().source(data, [0, 1])(20, np.random.default_rng(0))
    learner = graph.ProtoMAML(backbone.build(backbone.prepare(data), 2))
    adapter = ro.AdversarialAdapter(learner, soft_error, adversary=None)

    def accuracy(inputs):
        return ro.accuracy(adapter, tasks.map_inputs(lambda nodes: inputs[nodes])).mean()

    with torch.no_grad():
        attacked = getattr(Attacker(backbone, data), attack)(adapter, tasks, size)
    assert accuracy(attacked) < accuracy(backbone.prepare(flipped(data, 0.1, 0))) - 5
