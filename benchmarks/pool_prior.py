"""Meta-learn how the pool weighs its experts when each class has one example.

It writes the prior that the package ships, and held_out_priors.json: for each group of graphs, a
prior that saw none of them. The other benchmarks score a graph with those.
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
WAYS, QUERIES = 5, 64


def held_out_prior(name):
    """Return a prior that never saw this graph."""
    (group,) = (index for index, names in enumerate(GROUPS) if name in names)
    return json.loads(HELD_OUT.read_text())[group]


@torch.no_grad()
def prepared(data):
    views, spaces = prepare(data)
    return data, spaces, graph.HopMix().build(views, 2).embed(views)


def task(data, spaces, z, rng):
    """Return the experts' scores for the queries of a random episode, and what goes with them."""
    large = np.flatnonzero(np.bincount(data.y[data.y >= 0]) >= 16)
    classes = rng.permutation(large)[: rng.choice([2, 2, 3, WAYS])]
    members = [rng.permutation(np.flatnonzero(data.y == c)) for c in classes]
    answers = rng.choice(len(classes), QUERIES)
    queries = np.array([rng.choice(members[c][1:]) for c in answers])
    panel = Panel(spaces, z, np.array([each[0] for each in members]), np.arange(len(classes)))
    missing = 0, WAYS - len(classes)
    offsets = F.pad(torch.zeros(len(classes)), missing, value=-100)
    return F.pad(panel(queries), (0, 0, *missing)), torch.from_numpy(answers), offsets, panel.traits


@torch.no_grad()
def draw(real, graphs, each):
    """Return a list of tasks for each graph's name."""
    rng, found = np.random.default_rng(0), {"generated": []}
    for name in labelled_graphs.NAMES:
        ready = prepared(labelled_graphs.load(name))
        found[name] = [task(*ready, rng) for _ in range(real)]
    for _ in range(graphs):
        ready = prepared(generated(rng))
        found["generated"] += [task(*ready, rng) for _ in range(each)]
    return found


def train(tasks, steps, rate=0.01):
    scores, answers, offsets, traits = (torch.stack(column) for column in zip(*tasks, strict=True))
    shared = (each[:, None].expand(-1, QUERIES, -1) for each in (offsets, traits))
    queries = scores, *shared, torch.zeros(len(tasks), QUERIES, 2, *scores.shape[2:])
    # Nothing is held out, which one row of zeros says.
    support = torch.zeros_like(scores[:, :1]), *(each[:, :1] for each in queries[1:])
    batch = ro.Tasks(support, answers[:, :1], queries, answers)
    learner = ro.ClosedForm(pool.Pool())
    adapter = ro.AdversarialAdapter(
        learner, F.cross_entropy, steps=0, adversary=None, path="stacked"
    )
    optimizer = torch.optim.Adam([learner.module.lone], rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        adapter.backward(batch)
        optimizer.step()
        schedule.step()
    return learner.module.prior()


@click.command(help=__doc__)
@click.option("--steps", default=60, show_default=True)
@click.option("--cache", type=Path, help="Keeps the tasks for another run.")
def main(steps, cache):
    tasks = torch.load(cache) if cache and cache.exists() else draw(real=80, graphs=60, each=5)
    if cache:
        torch.save(tasks, cache)

    def without(names):
        return [each for name, drawn in tasks.items() if name not in names for each in drawn]

    shipped = Path(pool.__file__).with_suffix(".json")
    shipped.write_text(json.dumps(train(without([]), steps)) + "\n")
    HELD_OUT.write_text(json.dumps([train(without(names), steps) for names in GROUPS]) + "\n")


if __name__ == "__main__":
    main()
