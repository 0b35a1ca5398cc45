"""Few-shot accuracy through fit and predict, beside the baselines on the same episodes."""

import time
from collections import defaultdict

import click
import numpy as np
import torch
import torch.nn.functional as F

import robustopt as ro
import robustopt_graph as graph
import sugrl
from cells import shown
from robustopt_graph.fewshot.model import FewShotModel
from robustopt_graph.fewshot.prior import train_prior
from timing import table

GRAPHS = {
    "cora": {},
    "citeseer": {},
    "computers": {"test_classes": 3},
    "coauthor-cs": {"ways": 5},
    "blogcatalog": {},
    "facebook": {},
    "actor": {},
    "digits": {},
}
DEPTHS = 0, 1, 2, 4, 8, 16


def nearest_mean(z, tasks):
    means = F.normalize(F.one_hot(tasks.support_y).float().mT @ z[tasks.support_x], dim=-1)
    return 100 * ((z[tasks.query_x] @ means.mT).argmax(-1) == tasks.query_y).float().mean(1).numpy()


def predicted(model, tasks, kept=slice(None), **options):
    """Return whether each prediction is right, in percent, and its confidence."""
    right, confidence = [], []
    for nodes, y, queries, answers in tasks:
        support = dict(zip(nodes.tolist(), y.tolist(), strict=True))
        found = model.predict(support, queries[kept], **options)
        right.append(100.0 * (found.label == answers[kept].numpy()))
        confidence.append(100 * found.confidence)
    return np.array(right), np.array(confidence)


def calibration_error(right, confidence):
    bins = (confidence.ravel() // 10).astype(int)
    return np.abs(np.bincount(bins, (right - confidence).ravel())).sum() / right.size


def measure(name, episodes):
    """Return ``[splits, episodes, ...]`` scores by shots and method."""
    data, rng, found = graph.load_dataset(name), np.random.default_rng(0), defaultdict(list)
    whole, sampler = graph.as_graph(data), graph.Episodes(queries=10, **GRAPHS[name])
    smoothed = {depth: graph.Smoothed(hops=depth).prepare(whole) for depth in DEPTHS}
    with ro.seeded(0):
        encoded = sugrl.embed(data)
    start = time.perf_counter()
    views = graph.HopMix().prepare(whole)
    preparing = time.perf_counter() - start
    for split in sampler.class_splits(whole, rng):
        # This is what `fit` does, but the views read no label, so the splits share them.
        start, known = time.perf_counter(), whole.without(split.test)
        model = FewShotModel(known, views, train_prior(known, views, seed=0))
        found["fit"].append(preparing + time.perf_counter() - start)
        for shots in 1, 5:
            tasks = sampler.replace(shots=shots).source(whole, split.test)(episodes, rng)
            found[shots, "default"].append(predicted(model, tasks))
            found[shots, "sugrl"].append(sugrl.probe_accuracy(encoded, tasks))
            for depth, z in smoothed.items():
                found[shots, depth].append(nearest_mean(z, tasks))
            if shots == 1:
                found["transductive"].append(predicted(model, tasks, transductive=True)[0].mean(1))
                # Ten queries of the first class, and two of each other one.
                kept = (torch.arange(10 * sampler.ways) % 10 < 2) | (tasks.query_y[0] == 0)
                found["unbalanced"].append(
                    predicted(model, tasks, kept, transductive=True)[0].mean(1)
                    - found[1, "default"][-1][0][:, kept].mean(1)
                )
    return {key: np.array(values) for key, values in found.items()}


@click.command(help=__doc__)
@click.argument("graphs", nargs=-1, type=click.Choice(list(GRAPHS)))
@click.option("--episodes", default=100, show_default=True, help="For each class split.")
def main(graphs, episodes):
    rows, more = [], []
    for name in graphs or GRAPHS:
        found, errors = measure(name, episodes), []
        for shots in 1, 5:
            right, confidence = found[shots, "default"].swapaxes(0, 1)
            default = right.mean(-1)
            best = max((found[shots, depth] for depth in DEPTHS), key=np.mean)
            rivals = best, found[shots, 0], found[shots, "sugrl"]
            cells = [f"{each.mean():.1f} ({shown(default - each, '+.1f')})" for each in rivals]
            rows.append([name, shots, shown(default), *cells])
            errors.append(f"{calibration_error(right, confidence):.1f}")
        transductive = shown(found["transductive"]), shown(found["unbalanced"], "+.1f")
        more.append([name, *transductive, " / ".join(errors), f"{np.median(found['fit']):.1f}"])
    table(["Graph", "Shots", "Default", "Baseline", "Features alone", "SUGRL-style"], rows)
    table(["Graph", "Transductive", "Gain if unbalanced", "Calibration error", "fit, s"], more)


if __name__ == "__main__":
    main()
