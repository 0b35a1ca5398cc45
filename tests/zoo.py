"""Every kind of model that the wrappers promise to handle, each with tasks to match."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn

import robustopt as ro
from reference import random_tasks

RING = torch.tensor([[0, 1, 2, 3, 1, 2, 3, 0], [1, 2, 3, 0, 0, 1, 2, 3]])


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(3, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(30, 2), nn.Linear(3, 3)

    def forward(self, x):
        return self.used(x)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(33, 2)

    def forward(self, context, x):
        return self.layer(torch.cat([context, x], -1))


class SharedGraph(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x, RING)


def tied():
    model = nn.Sequential(nn.Linear(30, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[3].weight = model[1].weight
    return model


def reused():
    layer = nn.Linear(4, 4)
    return nn.Sequential(nn.Linear(30, 4), layer, nn.Tanh(), layer)


def frozen():
    return nn.Sequential(nn.Linear(30, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 2))


def convolutional(*middle):
    return nn.Sequential(nn.Conv2d(1, 2, 3), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(18, 2))


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, activation="gelu", batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(12, 2))


def graph_sequential():
    layers = [(gnn.GCNConv(30, 4), "x, edges -> x"), nn.Tanh(), nn.Linear(4, 2)]
    return SharedGraph(gnn.Sequential("x, edges", layers))


def regression_tasks():
    return ro.Tasks(*(torch.randn(3, 5, 1) for _ in range(4)))


def two_input_tasks():
    return random_tasks().map_inputs(lambda x: (x[..., :3].cos(), x))


def token_tasks():
    return random_tasks(shape=(3,)).map_inputs(lambda x: torch.randint(9, x.shape))


def own_graph_tasks():
    tasks, edges = random_tasks(query=4), torch.randint(4, (3, 2, 7))
    return replace(tasks, support_x=(tasks.support_x, edges), query_x=(tasks.query_x, edges))


@dataclass
class Kind:
    """``path`` is what MAML takes with no adversary; ``l2l`` says if learn2learn gets it right."""

    build: Callable
    path: str
    tasks: Callable = random_tasks
    loss: Callable = F.cross_entropy
    site: dict = field(default_factory=dict)
    l2l: bool = True


def shaped(*shape):
    return lambda: random_tasks(shape=shape)


def four_nodes():
    return random_tasks(query=4)


KINDS = {
    "perceptron": Kind(lambda: nn.Sequential(nn.Linear(30, 4), nn.Tanh(), nn.Linear(4, 2)), "span"),
    "regression": Kind(
        lambda: nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)),
        "stacked",
        regression_tasks,
        F.mse_loss,
    ),
    "convolution": Kind(convolutional, "stacked", shaped(1, 5, 5)),
    "BatchNorm, batch statistics": Kind(
        lambda: convolutional(nn.BatchNorm2d(2, track_running_stats=False)),
        "stacked",
        shaped(1, 5, 5),
    ),
    "BatchNorm, tracked": Kind(
        lambda: convolutional(nn.BatchNorm2d(2)), "stacked", shaped(1, 5, 5)
    ),
    "LSTM": Kind(lambda: Recurrent(nn.LSTM), "stacked", shaped(4, 3)),
    "GRU": Kind(lambda: Recurrent(nn.GRU), "stacked", shaped(4, 3)),
    "attention": Kind(attention, "stacked", shaped(3, 4), l2l=False),
    "tied weights": Kind(tied, "span", l2l=False),
    "a layer used twice": Kind(reused, "span", l2l=False),
    "frozen weights": Kind(frozen, "stacked", l2l=False),
    "unused weights": Kind(Unused, "span", l2l=False),
    "weight norm": Kind(
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(30, 2)), "stacked", l2l=False
    ),
    "several inputs": Kind(TwoInputs, "stacked", two_input_tasks, site={"attack_input": 1}),
    "integer tokens": Kind(
        lambda: nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 2)),
        "stacked",
        token_tasks,
        site={"attack_layer": "0"},
    ),
    "GCN, one shared graph": Kind(lambda: SharedGraph(gnn.GCNConv(30, 2)), "span", four_nodes),
    "GCN, a graph per task": Kind(
        lambda: gnn.GCNConv(30, 2), "loop", own_graph_tasks, site={"attack_input": 0}
    ),
    "PyG Sequential": Kind(graph_sequential, "span", four_nodes, l2l=False),
}
