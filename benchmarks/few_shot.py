"""Few-shot accuracy through fit and predict, beside the baselines on the same episodes."""

import time
from collections import defaultdict
from dataclasses import replace

import click
import numpy as np
import torch
import torch.nn.functional as F

import robustopt as ro
import robustopt_graph as graph
import sugrl
from cells import shown
from pool_prior import held_out_prior
from robustopt_graph.fewshot.classifier import Classifier
from robustopt_graph.fewshot.model import FewShotModel
from robustopt_graph.fewshot.pool import Pool
from robustopt_graph.fewshot.prior import train_prior
from robustopt_graph.fewshot.spaces import prepare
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
VARIANTS = [(depth, tfidf) for depth in (0, 1, 2, 4, 8, 16) for tfidf in (False, True)]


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


def rivals(data, encoder):
    """Return the baseline's embeddings by depth and weighting, and the self-supervised ones."""
    whole, smoothed = graph.as_graph(data), {}
    for depth, tfidf in VARIANTS:
        smoothed[depth, tfidf] = graph.Smoothed(hops=depth, tfidf=tfidf).prepare(whole)
    with ro.seeded(0):
        return smoothed, sugrl.embed(data) if encoder else None


def stripped(classifier):
    """Return the classifier without each of the parts that it learns."""
    plain = train_prior(classifier.graph.without(classifier.graph.classes), classifier.views, 0)
    return {
        "Mixer's training": replace(classifier, prior=plain).rehearsed(0),
        "Rehearsal": replace(classifier, shift=None),
        "Pool's prior": replace(classifier, pool=Pool().with_lopsided_graphs().prior()).rehearsed(
            0
        ),
    }


def measure(name, episodes, splits, encoder, parts):
    """Return ``[splits, episodes, ...]`` scores by shots and method."""
    data, rng, found = graph.load_dataset(name), np.random.default_rng(0), defaultdict(list)
    whole, sampler = graph.as_graph(data), graph.Episodes(queries=10, **GRAPHS[name])
    smoothed, encoded = rivals(data, encoder)
    start = time.perf_counter()
    views, spaces = prepare(whole)
    preparing = time.perf_counter() - start
    for split in sampler.class_splits(whole, rng)[:splits]:
        # This is what `fit` does, but the views read no label, so the splits share them.
        start, known = time.perf_counter(), whole.without(split.test)
        untrained = Classifier(known, views, {}, lambda: spaces, held_out_prior(name))
        model = FewShotModel(untrained.trained(seed=0))
        found["fit"].append(preparing + time.perf_counter() - start)
        for shots in 1, 5:
            tasks = sampler.replace(shots=shots).source(whole, split.test)(episodes, rng)
            # Five examples vary less than one, and take five times as long.
            tasks = tasks if shots == 1 else tasks[: 1 + episodes // 5]
            found[shots, "default"].append(predicted(model, tasks))
            if encoder:
                found[shots, "sugrl"].append(sugrl.probe_accuracy(encoded, tasks))
            for variant, z in smoothed.items():
                found[shots, variant].append(nearest_mean(z, tasks))
            if shots == 1 and parts:
                for part, each in stripped(model.classifier).items():
                    found["without", part].append(predicted(FewShotModel(each), tasks)[0].mean(1))
            if shots == 1:
                few = tasks[: 1 + episodes // 15]
                plain = found[1, "default"][-1][0][: len(few)]
                moved = predicted(model, few, transductive=True)[0]
                found["transductive"].append(moved.mean(1) - plain.mean(1))
                # Ten queries of the first class, and two of each other one.
                kept = (torch.arange(10 * sampler.ways) % 10 < 2) | (tasks.query_y[0] == 0)
                moved = predicted(model, few, kept, transductive=True)[0]
                found["unbalanced"].append(moved.mean(1) - plain[:, kept].mean(1))
    return {key: np.array(values) for key, values in found.items()}


@click.command(help=__doc__)
@click.argument("graphs", nargs=-1, type=click.Choice(list(GRAPHS)))
@click.option("--episodes", default=30, show_default=True, help="For each class split.")
@click.option("--splits", default=21, show_default=True, help="The most class splits.")
@click.option("--encoder", is_flag=True, help="Also train the self-supervised encoder.")
@click.option("--parts", is_flag=True, help="Also leave out each learned part, at one shot.")
def main(graphs, episodes, splits, encoder, parts):
    rows, more, losses = [], [], []
    for name in graphs or GRAPHS:
        found, errors = measure(name, episodes, splits, encoder, parts), []
        whole = found[1, "default"][:, 0].mean(-1)
        without = {key[1]: v - whole for key, v in found.items() if key[0] == "without"}
        losses.append([name, *(shown(each, "+.1f") for each in without.values())])
        for shots in 1, 5:
            right, confidence = found[shots, "default"].swapaxes(0, 1)
            default = right.mean(-1)
            best, alone = (
                max((found[shots, each] for each in among), key=np.mean)
                for among in (VARIANTS, VARIANTS[:2])
            )
            others = [best, alone, found[shots, "sugrl"]] if encoder else [best, alone]
            cells = [f"{each.mean():.1f} ({shown(default - each, '+.1f')})" for each in others]
            rows.append([name, shots, shown(default), *cells])
            errors.append(f"{calibration_error(right, confidence):.1f}")
        transductive = shown(found["transductive"], "+.1f"), shown(found["unbalanced"], "+.1f")
        more.append([name, *transductive, " / ".join(errors), f"{np.median(found['fit']):.1f}"])
    titles = ["Graph", "Shots", "Default", "Baseline", "Features alone"]
    table(titles + ["SUGRL-style"] * encoder, rows)
    table(["Graph", "Gain", "Gain if unbalanced", "Calibration error", "fit, s"], more)
    if parts:
        table(["Left out", *without], losses)


if __name__ == "__main__":
    main()
