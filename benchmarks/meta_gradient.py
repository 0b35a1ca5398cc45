"""Time one second-order meta-gradient beside other libraries, on the same tasks."""

import copy
import sys
import time
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import click
import learn2learn as l2l
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
from peers import PEERS
from robustopt_graph import SGC, Episodes, load_dataset
from timing import peak_megabytes, race, table


@dataclass
class Work:
    model: nn.Module
    tasks: ro.Tasks
    steps: int
    lr: float
    loss: object = F.cross_entropy
    attacked: bool = False


@cache
def citeseer():
    data = load_dataset("citeseer")
    return data, SGC().prepare(data)


def meta_sgc(count, attacked):
    data, inputs = citeseer()
    nodes = Episodes().source(data, range(6))(count, np.random.default_rng(0))
    model = nn.Sequential(nn.Linear(3703, 16), nn.Linear(16, 2))
    return Work(model, nodes.map_inputs(inputs.__getitem__), 10, 0.5, attacked=attacked)


def regression(count, widths, support, query, steps):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    x = [torch.randn(count, samples, widths[0]) for samples in (support, query)]
    tasks = ro.Tasks(x[0], x[0].sin(), x[1], x[1].sin())
    return Work(nn.Sequential(*layers[:-1]), tasks, steps, 0.01, F.mse_loss)


def conv4(count):
    def block(inputs):
        norm = nn.BatchNorm2d(64, track_running_stats=False)
        return nn.Conv2d(inputs, 64, 3, stride=2, padding=1), norm, nn.ReLU()

    blocks = [layer for inputs in (1, 64, 64, 64) for layer in block(inputs)]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(256, 5))
    x, y = torch.rand(2, count, 5, 1, 28, 28), torch.arange(5).repeat(count, 1)
    return Work(model, ro.Tasks(x[0], y, x[1], y), 1, 0.1)


WORKS = {
    "Meta-SGC, 32 tasks": lambda: meta_sgc(32, False),
    "Meta-SGC, 32 tasks, Wasserstein": lambda: meta_sgc(32, True),
    "Meta-SGC, 5 tasks": lambda: meta_sgc(5, False),
    "Meta-SGC, 5 tasks, Wasserstein": lambda: meta_sgc(5, True),
    "Meta-SGC, 1 task": lambda: meta_sgc(1, False),
    "Sine MLP, 25 tasks": lambda: regression(25, (1, 40, 40, 1), 10, 10, 5),
    "Sine MLP, 1 task": lambda: regression(1, (1, 40, 40, 1), 10, 10, 5),
    "Conv4, 32 tasks": lambda: conv4(32),
    "Conv4, 1 task": lambda: conv4(1),
    "meta-tail2vec, 4 tasks": lambda: regression(4, (128, 1024, 128), 5, 1, 5),
    "Wide MLP, 8 tasks of 100 samples": lambda: regression(8, (64, 256, 256, 64), 100, 100, 3),
}


def wrapped(work, **options):
    adversary = ro.Wasserstein() if work.attacked else None
    maml = l2l.algorithms.MAML(work.model, work.lr)
    return ro.AdversarialAdapter(maml, work.loss, steps=work.steps, adversary=adversary, **options)


def batched(work):
    robust = wrapped(work)
    return lambda: robust.backward(work.tasks)


def compiled(work):
    robust, start = wrapped(work, compile=True), time.perf_counter()
    robust.backward(work.tasks)
    print(f"Compiled in {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    work.model.zero_grad()
    return lambda: robust.backward(work.tasks)


def own_loop(work):
    robust, tasks = wrapped(work), list(work.tasks)
    idle = ro.SharpnessMetaOptimizer(torch.optim.SGD(robust.parameters(), 0), probability=0)

    def run():
        for x, y, query_x, query_y in idle.replay(tasks):
            (work.loss(robust.clone().adapt_to(x, y)(query_x), query_y) / len(tasks)).backward()

    return run


def disagreeing(work, contenders):
    """Name the peers whose float64 gradient is not learn2learn's, and stop if ours is not."""
    floats = {
        k: v.double()
        for k, v in vars(work.tasks).items()
        if v is not None and v.is_floating_point()
    }
    found = {}
    for name, contender in contenders.items():
        exact = replace(
            work, model=copy.deepcopy(work.model).double(), tasks=replace(work.tasks, **floats)
        )
        contender(exact)()
        found[name] = torch.cat([weight.grad.flatten() for weight in exact.model.parameters()])
    exact = found["learn2learn"]
    wrong = [name for name in found if (found[name] - exact).norm() > 1e-8 * exact.norm()]
    if any(name not in PEERS for name in wrong):
        raise SystemExit(f"{wrong} disagree with learn2learn.")
    return wrong


def row(name, contenders, seconds, memory):
    with ro.seeded(0):
        work = WORKS[name]()
    wrong = disagreeing(work, contenders)
    runners = {
        key: make(replace(work, model=copy.deepcopy(work.model)))
        for key, make in contenders.items()
    }
    times = race(runners, seconds)
    cells = [f"{1000 * t:.1f} ms ({times['learn2learn'] / t:.2f}x)" for t in times.values()]
    if memory:
        cells = [
            f"{c}, {peak_megabytes(r):.0f} MB" for c, r in zip(cells, runners.values(), strict=True)
        ]
    cells = [c + ", other gradient" * (key in wrong) for c, key in zip(cells, times, strict=True)]
    return [name, wrapped(work).explain(work.tasks).kind, *cells]


@click.command(help=__doc__)
@click.option("--threads", default=1, show_default=True)
@click.option("--seconds", default=5.0, show_default=True, help="Time spent on each row.")
@click.option("--only", default="", help="Run the rows whose names contain this.")
@click.option("--brief", is_flag=True, help="Compare with learn2learn alone, and skip memory.")
@click.option("--compile", "compiling", is_flag=True, help="Add compile=True.")
def main(threads, seconds, only, brief, compiling):
    torch.set_num_threads(threads)
    peers = {"learn2learn": PEERS["learn2learn"]} if brief else PEERS
    contenders = {**peers, "robustopt, own loop": own_loop, "robustopt": batched}
    contenders |= {"robustopt, compiled": compiled} if compiling else {}
    rows = (row(name, contenders, seconds, not brief) for name in WORKS if only in name)
    table([f"Work, {threads} thread(s)", "Learner", *contenders], rows)


if __name__ == "__main__":
    main()
