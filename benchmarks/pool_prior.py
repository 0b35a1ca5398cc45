"""Meta-learn the pool's prior across real and generated graphs, through both wrappers.

It writes the prior that the package ships, and held_out_priors.json: for each group of graphs,
a prior that saw none of them. The other benchmarks score a graph with those.
"""

import json
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F

import labelled_graphs
import robustopt as ro
import robustopt_graph as graph
from generated_graphs import generated
from robustopt_graph.fewshot import pool
from robustopt_graph.fewshot.panel import Panel
from robustopt_graph.fewshot.spaces import prepare

GROUPS = [
    ["cora", "cora-text", "computers", "twitch", "wiki", "brazil-airports", "europe-airports"],
    [
        "citeseer",
        "facebook",
        "facebook-links",
        "actor",
        "digits",
        "reed-year",
        "reed-dorm",
        "hopkins-year",
    ],
    ["coauthor-cs", "blogcatalog", "chameleon", "minesweeper", "email", "dblp", "texas", "acm"],
]
"""Graphs that share nodes, or are of one family, are in one group."""
HELD_OUT = Path(__file__).with_name("held_out_priors.json")
WAYS, HELD, QUERIES = 8, 64, 64


def held_out_prior(name):
    """Return a prior that never saw this graph."""
    (group,) = (index for index, names in enumerate(GROUPS) if name in names)
    return json.loads(HELD_OUT.read_text())[group]


@torch.no_grad()
def prepared(data):
    views, spaces = prepare(data)
    return data, spaces, graph.HopMix().build(views, 2).embed(views)


def task(data, spaces, z, rng, lone=False):
    """Return the experts' scores on held-out examples and on queries, for a random task."""
    kind = rng.choice(["episode", "even", "share", "new", "noise"], p=[0.36, 0.34, 0.1, 0.1, 0.1])
    kind = "episode" if lone else kind
    large = np.flatnonzero(np.bincount(data.y[data.y >= 0]) >= 20)
    ways = rng.choice([2, 2, 3, 5]) if kind in ("episode", "noise") else WAYS
    members = [rng.permutation(np.flatnonzero(data.y == c)) for c in rng.permutation(large)[:ways]]
    sizes, new = np.array([len(each) for each in members]), None
    counts = np.full(len(sizes), 1 if lone else rng.choice([1, 1, 2, 3, 3, 5, 5, 10, 20]))
    if kind == "noise":
        counts = np.full(len(sizes), rng.choice([2, 3, 5, 10, 20]))
    if kind in ("share", "new"):
        counts = 1 + rng.multinomial(int(np.exp(rng.uniform(3, 6.5))), sizes / sizes.sum())
    if kind == "new":
        new = np.arange(len(sizes)) < min(rng.integers(1, 3), len(sizes) - 1)
        counts[new] = rng.integers(1, 6)
    counts = np.minimum(counts, sizes // 2)
    nodes = np.concatenate([each[:n] for each, n in zip(members, counts, strict=True)])
    y = np.arange(len(sizes)).repeat(counts)
    answers = rng.choice(len(sizes), QUERIES, p=None if kind == "episode" else sizes / sizes.sum())
    queries = np.array([rng.choice(members[c][counts[c] :]) for c in answers])
    if kind == "noise":
        nodes, answers = (
            rng.choice(len(data), len(y), False),
            rng.integers(len(sizes), size=QUERIES),
        )
    panel = Panel(spaces, z, nodes, y, new)
    held, truth = (part[:HELD] for part in panel.held_out(HELD))
    offsets = F.pad(torch.zeros(len(sizes)), (0, WAYS - len(sizes)), value=-100)

    # The graph of an episode holds other classes, and only some users have labels that say so.
    crowd = panel.crowd(
        None if kind in ("episode", "noise") else rng.permutation(np.hstack(members))
    )
    crowd = crowd * (kind != "episode" or rng.random() < 0.25)

    def padded(scores, rows):
        return F.pad(scores, (0, 0, 0, WAYS - len(sizes), 0, rows - len(scores)))

    support = padded(held, HELD), F.pad(truth, (0, HELD - len(truth)))
    shared = offsets, panel.traits, padded(crowd, 2)
    return *support, padded(panel(queries), QUERIES), torch.from_numpy(answers), *shared


@torch.no_grad()
def draw(real, graphs, each):
    """Return a list of tasks for each graph's name."""
    rng, found = np.random.default_rng(0), {"generated": []}
    for name in (name for name in labelled_graphs.NAMES if name not in labelled_graphs.NEW):
        ready = prepared(labelled_graphs.load(name))
        found[name] = [task(*ready, rng) for _ in range(real)]
        alone = np.random.default_rng(1)
        found[name] += [task(*ready, alone, lone=True) for _ in range(real)]
    for _ in range(graphs):
        ready = prepared(generated(rng))
        found["generated"] += [task(*ready, rng) for _ in range(each)]
    return found


def sampler(tasks, held, count, rng):
    """Return a function that draws a batch of these tasks, with this many held-out rows."""
    columns = [torch.stack(column) for column in zip(*tasks, strict=True)]
    columns[:2] = (column[:, :held] for column in columns[:2])

    def batch():
        chosen = rng.choice(len(tasks), count)
        support, truth, queries, answers, *shared = (column[chosen] for column in columns)

        def samples(scores):
            rows = scores.shape[1]
            return scores, *(each[:, None].expand(-1, rows, *each.shape[1:]) for each in shared)

        return ro.Tasks(samples(support), truth, samples(queries), answers)

    return batch


def train(tasks, steps):
    # With one example a class nothing is held out, so such tasks are cheap enough to take many.
    lone, others = ([each for each in tasks if each[0].any() == held] for held in (False, True))
    rng = np.random.default_rng(0)
    samplers = sampler(lone, 1, 96, rng), sampler(others, HELD, 24, rng)
    learner = ro.ClosedForm(pool.Pool())
    attack = ro.GradientStep(radius=0.02)
    settings = {"adversary": None, "query_adversary": attack, "attack_input": 0, "path": "stacked"}
    adapter = ro.AdversarialAdapter(learner, F.cross_entropy, steps=0, **settings)
    matrices = [weight for name, weight in learner.module.named_parameters() if name != "head"]
    adam = torch.optim.Adam(matrices, 0.08)
    optimizer = ro.SharpnessMetaOptimizer(adam, radius=0.2, probability=0.2, average=False)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        for chunk in optimizer.replay([batch() for batch in samplers]):
            adapter.backward(chunk)
        # The first column is each row's constant; the others are kept small.
        sum(2e-3 * weight[:, 1:].square().sum() for weight in matrices).backward()
        torch.nn.utils.clip_grad_norm_(matrices, 0.3)
        optimizer.step()
        schedule.step()
    return learner.module.with_lopsided_graphs().prior()


@click.command(help=__doc__)
@click.option("--steps", default=150, show_default=True)
@click.option("--cache", type=Path, help="Keeps the tasks for another run.")
def main(steps, cache):
    tasks = torch.load(cache) if cache and cache.exists() else draw(real=45, graphs=130, each=6)
    if cache:
        torch.save(tasks, cache)

    def without(names):
        return [each for name, drawn in tasks.items() if name not in names for each in drawn]

    shipped = Path(pool.__file__).with_suffix(".json")
    shipped.write_text(json.dumps(train(without([]), steps)) + "\n")
    priors = [train(without(names), steps) for names in GROUPS]
    HELD_OUT.write_text(json.dumps(priors) + "\n")


if __name__ == "__main__":
    main()
