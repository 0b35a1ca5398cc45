import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv, SGConv
from torch_geometric.utils import to_undirected

import robustopt as ro
import robustopt_graph as graph
from robustopt_graph.backbones.contrast import contrast
from robustopt_graph.propagation import as_tensor
from robustopt_graph.reduction import Reduction, features_of


def test_sgc_propagates_as_torch_geometric_does():
    data = graph.load_dataset("digits")
    layer = SGConv(64, 64, K=3, bias=False)
    layer.lin.weight.data = torch.eye(64)
    expected = layer(F.normalize(data.x, p=1), data.edge_index)
    torch.testing.assert_close(graph.SGC(hops=3, normalize="rows").prepare(data), expected)


def test_nan_features_name_their_node():
    data = graph.load_dataset("digits")
    data.x[7, 3] = torch.nan
    with pytest.raises(ValueError, match="node 7"):
        graph.SGC().prepare(data)


@pytest.mark.parametrize(
    "backbone",
    [graph.GraphSAGE(), graph.GraphSAGE(aggregator="pool"), graph.GCN(), graph.HopMix()],
    ids=repr,
)
def test_batched_gradients_equal_those_of_the_loop(make_graph, backbone):
    data = make_graph()
    inputs = backbone.prepare(data)
    tasks = graph.Episodes(shots=2).source(data, range(6))(3, np.random.default_rng(0))
    tasks = tasks.map_inputs(lambda nodes: inputs[nodes].double())
    wrap = graph.ProtoMAML if isinstance(backbone, graph.HopMix) else ro.MAML
    learner = wrap(backbone.build(inputs, 2), 0.1).double()
    used = [weight for name, weight in learner.named_parameters() if name != "module.head"]
    slopes = [
        torch.autograd.grad(
            ro.AdversarialAdapter(learner, F.cross_entropy, steps=2, path=path).meta_loss(tasks),
            used,
        )
        for path in ("loop", "stacked")
    ]
    torch.testing.assert_close(*slopes)


def test_the_gradient_through_the_class_means_matches_finite_differences(make_graph):
    data = make_graph(signal=0.3)
    inputs = graph.HopMix().prepare(data).double()
    tasks = graph.Episodes(shots=2).source(data, range(6))(3, np.random.default_rng(0))
    tasks = tasks.map_inputs(lambda nodes: inputs[nodes])
    learner = graph.ProtoMAML(graph.HopMix().build(inputs, 2)).double()
    adapter = ro.AdversarialAdapter(learner, F.cross_entropy, steps=2, adversary=None)
    body = learner.module.body
    # gradcheck moves the entries of its inputs in place, and the learner holds those tensors.
    weights = body.gain, body.tilt, learner.log_rate
    assert torch.autograd.gradcheck(lambda *_: adapter.meta_loss(tasks), weights)


def test_graphsage_on_whole_neighbourhoods_equals_its_layers_on_the_graph():
    ring = to_undirected(torch.stack([torch.arange(9), torch.arange(9).roll(1)]))
    backbone = graph.GraphSAGE(fanout=2)
    inputs = backbone.prepare(Data(x=torch.randn(9, 5), edge_index=ring))
    model = backbone.build(inputs, 3)
    first, last = SAGEConv(5, 32), SAGEConv(32, 3)
    for plain, sampled in zip((first, last), model.layers, strict=True):
        plain.load_state_dict(sampled.state_dict())
    expected = last(first(inputs.x, ring).relu(), ring)
    torch.testing.assert_close(model(inputs[torch.arange(9)]), expected)


def test_the_trained_view_finds_the_words_that_neighbours_share(make_graph):
    data, rng = make_graph(), torch.Generator().manual_seed(0)
    chances = torch.where(torch.arange(300) % 30 == data.y[:, None], 0.3, 0.05)
    data.x = (torch.rand(chances.shape, generator=rng) < chances).float()
    whole = graph.as_graph(data)
    x = features_of(whole)

    def nearest_mean(z):
        z = F.normalize(z - z.mean(0))
        return ((z[6:] @ z[:6].T).argmax(1) == data.y[6:]).float().mean()

    trained = contrast(whole, x, Reduction.fit(x, 8))(as_tensor(x))
    assert nearest_mean(trained) > nearest_mean(data.x) + 0.1
