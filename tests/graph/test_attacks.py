import numpy as np
import pytest
import torch

import robustopt as ro
import robustopt_graph as graph
from robustopt_graph.evaluation.attacks import Attacker, flipped
from robustopt_graph.propagation import WeightedStep, as_tensor, step_of
from robustopt_graph.prototypes import soft_error


def victim(backbone, data):
    tasks = graph.Episodes().source(data, [0, 1])(20, np.random.default_rng(0))
    learner = graph.ProtoMAML(backbone.build(backbone.prepare(data), 2))
    adapter = ro.AdversarialAdapter(learner, soft_error, adversary=None, query_adversary=None)

    def accuracy(inputs):
        return ro.accuracy(adapter, tasks.map_inputs(lambda nodes: inputs[nodes])).mean()

    return adapter, tasks, accuracy


def test_random_flips_change_the_stated_share_of_edges(make_graph):
    clean = graph.as_graph(make_graph())
    changes = (flipped(clean, 0.25, 0).adjacency - clean.adjacency).data / clean.adjacency.nnz
    assert changes.clip(min=0).sum() == pytest.approx(0.125, abs=0.01)
    assert changes.clip(max=0).sum() == pytest.approx(-0.125, abs=0.01)


@pytest.mark.parametrize("backbone", [graph.Smoothed(hops=2), graph.HopMix()], ids=repr)
@pytest.mark.parametrize(("attack", "size"), [("features", 0.2), ("edges", 0.1)])
def test_attacks_through_the_propagation_beat_random_flips(make_graph, backbone, attack, size):
    data = graph.as_graph(make_graph(signal=0.4))
    adapter, tasks, accuracy = victim(backbone, data)
    with torch.no_grad():
        attacked = dict(getattr(Attacker(backbone, data), attack)(adapter, tasks, size))
    for source in "own", "transfer":
        worst = min(accuracy(x) for name, x in attacked.items() if name.startswith(source))
        assert worst < accuracy(backbone.prepare(flipped(data, 0.1, 0))) - 5


def test_an_attack_on_edges_spends_nothing_on_those_that_weigh_nothing(make_graph):
    data = make_graph(signal=0.4)
    data.edge_weight = torch.where(data.edge_index.sum(0) % 4 == 0, 1e-6, 1.0)
    data, backbone = graph.as_graph(data), graph.Smoothed(hops=2)
    adapter, tasks, _ = victim(backbone, data)
    with ro.seeded(0):
        attacked = Attacker(backbone, data).rewired(adapter, tasks, 0.3)
    removed = data.weighted.multiply(data.adjacency > attacked.adjacency).data
    removed = removed[removed > 0]
    assert len(removed) and removed.min() > 1e-3


def test_a_shift_is_spread_in_every_way_on_both_models_and_meets_both_fits(make_graph):
    data = make_graph(width=200)
    data.x = (data.x > 3).float()
    data, backbone = graph.as_graph(data), graph.Smoothed(hops=1)
    adapter, tasks, _ = victim(backbone, data)
    with torch.no_grad():
        attacked = dict(Attacker(backbone, data).features(adapter, tasks, 0.0))
    assert set(attacked) == {
        f"{source}, {spread}, {fit}"
        for source in ("own", "transfer")
        for spread in ("all", "present", "45%", "10%", "1%", "one")
        for fit in ("kept", "refitted")
    }
    clean = backbone.prepare(data)
    for x in attacked.values():
        torch.testing.assert_close(x @ x.T, clean @ clean.T, atol=1e-3, rtol=0)


def test_attacks_differentiate_the_gated_model_that_predicts(make_graph):
    data = graph.as_graph(make_graph())
    encode = graph.HopMix().encoder(data, data.features, step_of(data))
    step = WeightedStep(data.edge_index, torch.ones(data.adjacency.nnz), len(data))
    found = encode(as_tensor(data.features), step)
    expected = graph.HopMix().prepare(data)
    signs = (found * expected).sum(0).sign()  # An eigenvector's is arbitrary.
    torch.testing.assert_close(found * signs, expected, atol=1e-4, rtol=0)


def test_a_node_hardly_follows_edges_to_nodes_unlike_it(make_graph):
    data = make_graph(signal=2.0)
    data.edge_index = data.edge_index[:, ::2]
    data.edge_index = data.edge_index[:, (data.edge_index != 0).all(0)]
    # Node 0 gets two edges into its own class, and four into class 1.
    added = torch.tensor([[0] * 6, [6, 12, 1, 7, 13, 19]])
    data.edge_index = torch.cat([data.edge_index, added], 1)
    second_hop = graph.HopMix().prepare(data)[:, 1]
    own, other = (second_hop[data.y == c].mean(0) for c in (0, 1))
    assert second_hop[0] @ own > second_hop[0] @ other
