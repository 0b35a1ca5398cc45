"""The default model with few, some and many labels, beside the best of seven baselines.

It also leaves out each part of the model in turn.
"""

import pickle
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
import torch

import labelled_graphs
import robustopt_graph as graph
from cells import shown
from pool_prior import held_out_prior
from robustopt_graph.fewshot.panel import EXPERTS, Panel
from robustopt_graph.fewshot.pool import Pool
from robustopt_graph.fewshot.spaces import prepare
from simple_baselines import Baselines
from timing import table

SPLITS = {3: 5, 20: 3, 0.5: 1}
"""The number of random splits, by labels a class or by share."""
TITLES = "3 a class", "20 a class", "Half"
PARTS = *EXPERTS, "class frequencies", "kinds of graph", "trained view"


def baselines(data):
    """Return 100 for each right answer, by labels and split, and then by baseline."""
    models, found = Baselines(data), {}
    for labels, seed, examples, tests in splits(data):
        guesses = models.predictions(examples, data.y[examples], tests)
        found[labels, seed] = {k: 100.0 * (v == data.y[tests]) for k, v in guesses.items()}
    return found


def splits(data):
    for labels, count in SPLITS.items():
        for seed in range(count):
            yield labels, seed, *labelled_graphs.split(data.y, labels, np.random.default_rng(seed))


def chances(pool, panel, tests, parts=()):
    """Return what `predict` gives with a support set, and what it would without each part."""
    (held, truth), crowd, scores = panel.held_out(), panel.crowd(), panel(tests)
    whole = pool.prior()
    one_kind = Pool.of(whole | {key: whole[key][:1] for key in ("mean", "scales")})
    found = {}
    for part in None, *parts:
        kept = torch.tensor([expert != part for expert in EXPERTS])
        shares = None if part == "class frequencies" else crowd * kept
        chosen = one_kind if part == "kinds of graph" else pool
        weights, sizes = chosen.decide(held * kept, truth, panel.traits, shares)
        found[part] = (scores * kept @ weights + sizes).softmax(-1).numpy()
    return found


def scored(right, y, confidence=0):
    """Return the accuracy, the balanced accuracy and the mean confidence."""
    return right.mean(), np.mean([right[y == c].mean() for c in np.unique(y)]), confidence


@torch.no_grad()
def measure(name, cache):
    """Return ``[splits, 3]`` by labels and method, and the confidence on coin flips."""
    data, found = labelled_graphs.load(name), defaultdict(list)
    file = cache and cache / f"{name}.pkl"
    with torch.enable_grad():
        rivals = pickle.loads(file.read_bytes()) if file and file.exists() else baselines(data)
        views, spaces = prepare(data)
    if file:
        file.write_bytes(pickle.dumps(rivals))
    pool, embed = Pool.of(held_out_prior(name)), graph.HopMix().build(views, 2).embed
    z, untrained = embed(views), embed(views * (torch.arange(5) < 4)[:, None])
    for labels, seed, examples, tests in splits(data):
        task, y = (examples, data.y[examples]), data.y[tests]
        for method, right in rivals[labels, seed].items():
            found[labels, "baseline", method].append(scored(right, y))
        ours = chances(pool, Panel(spaces, z, *task), tests, PARTS[:-1])
        ours[PARTS[-1]] = chances(pool, Panel(spaces, untrained, *task), tests)[None]
        for part, each in ours.items():
            right = 100.0 * (each.argmax(1) == y)
            found[labels, part].append(scored(right, y, 100 * each.max(1).mean()))
    rng = np.random.default_rng(0)
    for shots in [3] * 12 + [20] * 3:
        nodes = rng.permutation(len(data))[:500]
        panel = Panel(spaces, z, nodes[: 2 * shots], np.arange(2 * shots) % 2)
        found["coin", shots].append(chances(pool, panel, nodes[100:])[None].max(1))
    return {key: np.array(rows).mean(0) for key, rows in found.items()}


def lead(found, labels):
    rivals = [scores for key, scores in found.items() if key[:2] == (labels, "baseline")]
    return found[labels, None] - np.max(rivals, 0)


def row(name, found):
    cells = [
        "{:.1f} ({:+.1f}, {:+.1f}), ".format(found[n, None][0], *lead(found, n))
        + f"{found[n, None][2]:.0f}"
        for n in SPLITS
    ]
    return name, *cells, " / ".join(f"{found['coin', shots].mean():.2f}" for shots in (3, 20))


def over(graphs, measure):
    return [shown(np.array([[measure(each, n)] for each in graphs]), "+.1f") for n in SPLITS]


@click.command(help=__doc__)
@click.argument("graphs", nargs=-1)
@click.option("--set-aside", is_flag=True, help="Score the graphs that no choice has seen.")
@click.option("--cache", type=Path, help="A folder that keeps the baselines' answers.")
def main(graphs, set_aside, cache):
    names = graphs or (labelled_graphs.SET_ASIDE if set_aside else labelled_graphs.NAMES)
    found = {name: measure(name, cache) for name in names}
    table(["Graph", *TITLES, "Coin flips"], (row(*each) for each in found.items()))
    groups = {"All": names, "The last four": [n for n in names if n in labelled_graphs.NEW]}
    rows = [
        [title, *over([found[n] for n in group], lambda each, n: lead(each, n)[0])]
        for title, group in groups.items()
        if len(group) > 1
    ]
    table(["Mean lead", *TITLES], rows)
    if len(found) > 1:
        rows = [
            [part, *over(found.values(), lambda f, n, part=part: f[n, part][0] - f[n, None][0])]
            for part in PARTS
        ]
        table(["Left out", *TITLES], rows)


if __name__ == "__main__":
    main()
