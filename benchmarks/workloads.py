"""Time research workloads as their users write them, beside a loop over the tasks.

The loop is learn2learn's, or for an inner Adam the faster of higher's and TorchOpt's. Each row
first checks in float64 that the gradients agree.
"""

import copy
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from multiprocessing import get_context

import click
import higher
import learn2learn as l2l
import psutil
import torch
import torch.nn.functional as F
import torchopt
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GATConv, GCNConv, GINConv, SAGEConv, global_mean_pool

import robustopt as ro
from peers import call, math_attention
from timing import race, table


@dataclass
class Workload:
    """A list of tasks, and ``loss(outputs, y)`` or a `ModelLoss`."""

    model: nn.Module
    tasks: list
    loss: object = F.cross_entropy
    steps: int = 3
    lr: float = 0.05
    options: dict = field(default_factory=dict)

    def score(self, model, x, y):
        if isinstance(self.loss, ro.ModelLoss):
            return self.loss(model, x, y)
        return self.loss(call(model, x), y)


def perceptron(*widths, activation=nn.ReLU):
    pairs = pairwise(widths)
    return nn.Sequential(*(p for pair in pairs for p in (nn.Linear(*pair), activation())))[:-1]


def between(low, high):
    return int(torch.randint(low, high + 1, ()))


def listed(count, part, support, query):
    return [(*part(between(*support)), *part(between(*query))) for _ in range(count)]


def unequal():
    def part(n):
        return torch.randn(n, 32), torch.randint(5, (n,))

    return Workload(perceptron(32, 64, 5), listed(32, part, (5, 15), (10, 20)))


class GNN(nn.Module):
    def __init__(self, layer, width=64, outputs=2):
        super().__init__()
        self.layers = nn.ModuleList(layer(n, width) for n in (16, width, width))
        self.head = nn.Linear(width, outputs)

    def forward(self, graph):
        x = graph.x
        for layer in self.layers:
            x = layer(x, graph.edge_index).relu()
        if "edge_label_index" in graph:
            return x[graph.edge_label_index].prod(0).sum(1)
        return self.head(global_mean_pool(x, graph.batch))


def random_graph(nodes):
    ends = torch.randint(nodes, (2, nodes))
    return Data(x=torch.randn(nodes, 16), edge_index=torch.cat([ends, ends.flip(0)], 1))


def molecules(layer):
    def part(n):
        graphs = [random_graph(between(10, 30)) for _ in range(n)]
        return Batch.from_data_list(graphs), torch.arange(n) % 2

    return Workload(GNN(layer), listed(16, part, (10, 10), (10, 10)))


def links():
    def part(n):
        graph = random_graph(nodes := between(40, 80))
        graph.edge_label_index = torch.randint(nodes, (2, n))
        return graph, torch.randint(2, (n,)).to(graph.x)

    tasks = listed(16, part, (20, 40), (20, 40))
    return Workload(GNN(SAGEConv, 32), tasks, F.binary_cross_entropy_with_logits)


def poisson(model, x, source):
    """The residual of ``u'' = source``, with ``u(0) = 0``."""
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    return F.mse_loss(second, source) + model(torch.zeros(1, 1)).square().sum()


def waves(n):
    x = torch.rand(n, 1)
    return x, (3 * torch.rand(()) * x).sin()


def physics():
    model = perceptron(1, 32, 32, 1, activation=nn.Tanh)
    return Workload(model, listed(32, waves, (20, 20), (20, 20)), ro.ModelLoss(poisson), lr=0.01)


def inner_adam():
    tasks = listed(32, waves, (10, 10), (10, 10))
    model = perceptron(1, 40, 40, 1, activation=nn.Tanh)
    return Workload(model, tasks, F.mse_loss, 5, 0.01, {"optimizer": torch.optim.Adam})


def bert(width=64):
    from transformers import BertConfig, BertForSequenceClassification

    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 4 * width}
    config = BertConfig(vocab_size=1000, hidden_size=width, num_labels=5, **shape)

    def part(n):
        lengths = torch.randint(4, between(8, 16), (n, 1))
        real = (torch.arange(int(lengths.max())) < lengths).long()
        ids = torch.randint(1, 1000, real.shape) * real
        return {"input_ids": ids, "attention_mask": real}, torch.arange(n) % 5

    model, tasks = BertForSequenceClassification(config).eval(), listed(16, part, (5, 5), (5, 5))
    return Workload(model, tasks, lambda out, y: F.cross_entropy(out.logits, y), 2)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.genres = nn.Embedding(3000, 32), nn.Embedding(20, 32)
        self.layers = perceptron(64, 64, 64, 1)

    def forward(self, x):
        return self.layers(torch.cat([self.items(x[:, 0]), self.genres(x[:, 1])], 1))[:, 0]


def recommender():
    def part(n):
        x = torch.stack([torch.randint(size, (n,)) for size in (3000, 20)], 1)
        return x, torch.rand(n).round()

    tasks = listed(32, part, (3, 40), (5, 10))
    return Workload(Recommender(), tasks, F.binary_cross_entropy_with_logits)


def policy():
    def objective(model, states, y):
        actions, advantages = y
        chosen = model(states).log_softmax(1).gather(1, actions[:, None])[:, 0]
        return -(chosen * advantages).mean()

    def part(n):
        return torch.randn(n, 8), (torch.randint(4, (n,)), torch.randn(n))

    model = perceptron(8, 64, 64, 4, activation=nn.Tanh)
    return Workload(model, listed(20, part, (30, 100), (30, 100)), ro.ModelLoss(objective), 1)


WORKLOADS = {
    "A list of 32 small tasks of unequal size": unequal,
    "GCN, 16 tasks of molecule-sized graphs": partial(molecules, GCNConv),
    "A physics-informed MLP, 32 tasks": physics,
    "An MLP with inner Adam, 32 tasks": inner_adam,
    "GIN, 16 tasks of molecule-sized graphs": partial(
        molecules, lambda a, b: GINConv(nn.Sequential(perceptron(a, b, b), nn.BatchNorm1d(b)))
    ),
    "GAT, 16 tasks of molecule-sized graphs": partial(molecules, GATConv),
    "GraphSAGE, 16 link tasks": links,
    "A small BERT, 16 tasks of unequal length": bert,
    "A recommender, 32 users of unequal history": recommender,
    "A policy, 20 rollouts of unequal length": policy,
}


def ours(work, **settings):
    maml = ro.MAML(work.model, work.lr, **work.options)
    robust = ro.AdversarialAdapter(maml, work.loss, steps=work.steps, adversary=None, **settings)
    return robust, lambda: robust.backward(work.tasks)


def by_learn2learn(work, x, y):
    learner = l2l.algorithms.MAML(work.model, work.lr, allow_unused=True).clone()
    for _ in range(work.steps):
        learner.adapt(work.score(learner, x, y))
    return learner


def by_higher(work, x, y):
    adam = torch.optim.Adam(work.model.parameters(), work.lr)
    with higher.innerloop_ctx(work.model, adam, copy_initial_weights=False) as (model, inner):
        for _ in range(work.steps):
            inner.step(work.score(model, x, y))
    return model


def by_torchopt(work, x, y):
    model = torchopt.module_clone(work.model, by="reference")
    inner = torchopt.MetaAdam(model, work.lr)
    for _ in range(work.steps):
        inner.step(work.score(model, x, y))
    return model


def loop(work, adapt):
    with math_attention():
        for x, y, query_x, query_y in work.tasks:
            (work.score(adapt(work, x, y), query_x, query_y) / len(work.tasks)).backward()


def built(name, dtype):
    torch.set_default_dtype(dtype)
    with ro.seeded(0):
        return WORKLOADS[name]()


def row(name, seconds):
    exact = built(name, torch.float64)
    peers = [by_torchopt, by_higher] if exact.options else [by_learn2learn]
    found = []
    for run in lambda w: loop(w, peers[0]), lambda w: ours(w)[1]():
        run(work := copy.deepcopy(exact))
        grads = (weight.grad for weight in work.model.parameters())
        found.append(torch.cat([g.flatten() for g in grads if g is not None and g.any()]))
    if not (found[0] - found[1]).norm() <= 1e-7 * found[0].norm():
        raise SystemExit(f"{name}: the gradients differ.")
    work = built(name, torch.float32)
    robust, run = ours(copy.deepcopy(work))
    times = race({"ours": run, **{p: partial(loop, work, p) for p in peers}}, seconds)
    peer = min(times[each] for each in peers)
    return (
        name,
        robust.explain(work.tasks).kind,
        f"{1000 * peer:.0f}",
        f"{peer / times['ours']:.1f}x",
    )


def long_loop(memory):
    """Return the time and the peak memory of 800 steps. Call it in a process of its own."""
    torch.set_num_threads(1)
    work, process = replace(inner_adam(), options={}, steps=20), psutil.Process()
    ours(work, memory=1)[1]()  # This loads the code that the measured call needs.
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor() as pool:
        start, running = (
            time.perf_counter(),
            pool.submit(ours(replace(work, steps=800), memory=memory)[1]),
        )
        while wait([running], 0.005).not_done:
            peak = max(peak, process.memory_info().rss)
        running.result()
    return f"memory={memory}", f"{time.perf_counter() - start:.1f}", f"{(peak - before) / 1e6:.0f}"


@click.command(help=__doc__)
@click.option("--seconds", default=3.0, show_default=True, help="Time spent on each row.")
@click.option("--only", default="", help="Run the rows whose names contain this.")
def main(seconds, only):
    torch.set_num_threads(1)
    rows = (row(name, seconds) for name in WORKLOADS if only in name)
    table(["Work", "Path", "Loop, ms", "Speed"], rows)
    if only in "800 steps":
        with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            rows = pool.map(long_loop, (10000, 150, 50), chunksize=1)
        table(["800 exact steps, 32 tasks", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
