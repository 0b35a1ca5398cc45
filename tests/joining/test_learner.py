"""Tasks of graphs, joined into one, give what a loop over them gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data

import robustopt as ro
from reference import close, gradient

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error:Tasks now run")]


def graph(nodes):
    edges = torch.randint(nodes, (2, int(torch.randint(1, 9, ()))))
    atoms, bonds = torch.randint(5, (nodes,)), torch.randn(edges.shape[1], 4)
    return Data(x=torch.randn(nodes, 4), edge_index=edges, edge_attr=bonds, atoms=atoms, name="m")


def graphs():
    sizes = torch.randint(2, 7, (int(torch.randint(2, 5, ())),)).tolist()
    return Batch.from_data_list(list(map(graph, sizes))), torch.randint(2, (len(sizes),))


def links():
    found, count = graph(int(torch.randint(4, 9, ()))), int(torch.randint(2, 6, ()))
    found.edge_label_index = torch.randint(found.num_nodes, (2, count))
    return found, torch.randint(2, (count,))


def nodes():
    return (found := graph(int(torch.randint(3, 9, ())))), torch.randint(2, (found.num_nodes,))


def normalised():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.LayerNorm(4))


LAYERS = {
    "GCN": lambda: gnn.GCNConv(4, 4),
    "GraphSAGE": lambda: gnn.SAGEConv(4, 4),
    "GAT": lambda: gnn.GATConv(4, 2, heads=2),
    "GIN": lambda: gnn.GINConv(normalised(), train_eps=True),
    "GINE": lambda: gnn.GINEConv(normalised(), edge_dim=4),
}


class Net(nn.Module):
    def __init__(self, layer, after=lambda h: h):
        super().__init__()
        self.atoms, self.layer, self.head = nn.Embedding(5, 4), layer, nn.Linear(4, 2)
        self.after = after

    def forward(self, g):
        bonds = [g.edge_attr] if isinstance(self.layer, gnn.GINEConv) else []
        h = self.after(self.layer(g.x + self.atoms(g.atoms), g.edge_index, *bonds).tanh())
        if "edge_label_index" in g:
            return self.head(h[g.edge_label_index].prod(0))
        return self.head(h if g.batch is None else gnn.global_mean_pool(h, g.batch))


def compare(model, part, learner=ro.MAML, **settings):
    tasks, found = [(*part(), *part()) for _ in range(5)], []
    for path in "loop", None:
        twin = copy.deepcopy(model)
        robust = ro.AdversarialAdapter(learner(twin, 0.1), F.cross_entropy, path=path, **settings)
        grads = gradient(twin, lambda robust=robust: robust.backward(tasks))
        found.append((grads, robust.predict(tasks), twin.state_dict()))
    torch.testing.assert_close(*found, rtol=1e-7, atol=1e-9)
    return robust.explain(tasks)


@pytest.mark.parametrize("part", [graphs, links, nodes])
@pytest.mark.parametrize("layer", LAYERS)
def test_graph_link_and_node_tasks_equal_the_loop_under_the_default_attack(layer, part):
    assert compare(Net(LAYERS[layer]()), part, steps=2).kind == "joined"


@pytest.mark.parametrize(
    ("learner", "settings"),
    [
        (ro.Reptile, {}),
        (ro.IMAML, {"adversary": None}),
        (lambda model, lr: ro.MAML(model, lr, adapted=["head"], clip=0.1), {"memory": 1e-6}),
        (lambda model, lr: ro.MAMLPlusPlus(model, lr, 2), {"attack_layer": "atoms"}),
    ],
)
def test_other_learners_and_settings_equal_the_loop(learner, settings):
    assert compare(Net(LAYERS["GCN"]()), graphs, learner, **settings).kind == "joined"


def test_a_model_that_mixes_graphs_is_found_out():
    with pytest.warns(UserWarning, match="mixes"):
        assert compare(Net(LAYERS["GCN"](), lambda h: h - h.mean(0)), graphs).kind == "loop"


def test_a_weight_that_is_read_in_another_way_takes_the_loop():
    assert "prelu" in compare(Net(LAYERS["GCN"](), nn.PReLU()), graphs).reason


def test_episodes_of_graphs_are_measured():
    items = [graph(4) for _ in range(24)]
    for place, item in enumerate(items):
        item.y, item.x = torch.tensor([place % 4]), item.x / 9 + 3 * torch.eye(4)[place % 4]
    tasks = ro.Episodes(ways=2, shots=2, queries=3).source(items)(6)
    assert all(
        task.query_x.y.unique().tolist() == task.support_x.y.unique().tolist() for task in tasks
    )
    robust = ro.AdversarialAdapter(ro.MAML(Net(LAYERS["GCN"]()), 0.2), F.cross_entropy, steps=10)
    scores = ro.evaluate({"": robust}, tasks, ro.robustness_measures()).scores[""]
    assert scores["l2 attack=0.1"].mean() <= scores["accuracy"].mean() > 90
    close(robust.predict(tasks[2:4]), robust.predict(list(tasks))[2:4])
