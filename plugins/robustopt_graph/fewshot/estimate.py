"""How often the predictions will be right, judged on labels that the model did not see."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

import robustopt as ro
from robustopt_graph.fewshot.calibration import folds
from robustopt_graph.fewshot.classifier import Classifier
from robustopt_graph.fewshot.prior import classes_with, train_prior

_FEWEST_TESTS, _ENOUGH_TESTS = 10, 3000
_SPLITS, _EPISODES, _QUERIES = 8, 10, 10


class Estimate(NamedTuple):
    """An accuracy in percent, its 95% interval, and how it was found."""

    accuracy: float
    low: float
    high: float
    method: str

    def __str__(self) -> str:
        interval = f"95% interval {self.low:.1f} to {self.high:.1f}"
        return f"Estimated accuracy: {self.accuracy:.1f}% ({interval}), {self.method}."


def estimate(
    classifier: Classifier, nodes: np.ndarray, y: np.ndarray, transductive: bool, seed: int
) -> Estimate | None:
    """Hold out examples if there are enough, and otherwise known classes; or else return None."""
    if (np.bincount(y)[y] > 1).sum() >= max(_FEWEST_TESTS, len(y) / 2):
        return _from_examples(classifier, nodes, y, transductive, seed)
    return _from_classes(classifier, np.bincount(y), transductive, seed)


def _from_examples(
    classifier: Classifier, nodes: np.ndarray, y: np.ndarray, transductive: bool, seed: int
) -> Estimate:
    right: list[bool] = []
    for held in folds(y, 5, seed):
        classes, kept = np.unique(y[~held], return_inverse=True)
        blind = _without(classifier, nodes[held], seed)
        chances = blind.probabilities(nodes[~held], kept, nodes[held], transductive)
        right += list(classes[chances.argmax(1).numpy()] == y[held])
        if len(right) >= _ENOUGH_TESTS:
            break
    found = binomtest(int(sum(right)), len(right))
    low, high = found.proportion_ci(method="wilson")
    method = f"on {len(right)} held-out labels. It holds for nodes like the labelled ones"
    return Estimate(100 * found.statistic, 100 * low, 100 * high, method)


def _from_classes(
    classifier: Classifier, counts: np.ndarray, transductive: bool, seed: int
) -> Estimate | None:
    graph, rng = classifier.graph, np.random.default_rng(seed)
    known = graph.classes.get_indexer(classes_with(graph, counts.max() + _QUERIES))
    if len(known) <= len(counts):
        return None
    drawn = {frozenset(rng.choice(known, len(counts), replace=False)) for _ in range(4 * _SPLITS)}
    y, answers = (np.arange(len(counts)).repeat(each) for each in (counts, _QUERIES))
    scores = []
    for classes in rng.permutation(sorted(map(sorted, drawn)))[:_SPLITS]:
        members = [np.flatnonzero(graph.y == each) for each in rng.permutation(classes)]
        blind, row = _without(classifier, np.concatenate(members), seed), []
        for _ in range(_EPISODES):
            shuffled = [rng.permutation(each) for each in members]
            nodes = np.concatenate([each[:n] for each, n in zip(shuffled, counts, strict=True)])
            queries = np.concatenate([each[-_QUERIES:] for each in shuffled])
            chances = blind.probabilities(nodes, y, queries, transductive)
            row.append(100 * np.mean(chances.argmax(1).numpy() == answers))
        scores.append(row)
    mean, half = ro.interval(scores)
    assert half is not None
    method = "on known classes that were held out as if new. Yours may be easier or harder"
    return Estimate(mean, max(mean - half, 0), min(mean + half, 100), method)


def _without(classifier: Classifier, nodes: np.ndarray, seed: int) -> Classifier:
    """Return the classifier as it would be had these nodes no labels."""
    y, views = classifier.graph.y.copy(), classifier.views
    if (y[nodes] < 0).all():
        return classifier
    y[nodes] = -1
    graph = replace(classifier.graph, y=y)
    return Classifier(graph, views, train_prior(graph, views, seed), classifier.probe)
