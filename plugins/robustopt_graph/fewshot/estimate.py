"""How often the predictions will be right, judged on labels that the model did not see."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold

import robustopt as ro
from robustopt_graph.fewshot.classifier import Classifier
from robustopt_graph.fewshot.prior import classes_with

_FEWEST_TESTS, _ENOUGH_TESTS = 10, 3000
_FOLDS, _SPLITS, _EPISODES, _QUERIES = 5, 8, 10, 10
_SHOWN = 12


class Estimate(NamedTuple):
    """An estimate of the accuracy. All numbers are in percent.

    Attributes:
        accuracy: The share of held-out nodes that got their label.
        low: The start of its 95% interval.
        high: The end.
        method: How it was found.
        majority: The accuracy of always naming the commonest class.
        recall: Each class's share of right answers, by its label as text; None if unmeasured.
        partial: True if the graph may hold other classes than those on offer. Their nodes all get
            a wrong label, and the estimate does not count them.
    """

    accuracy: float
    low: float
    high: float
    method: str
    majority: float
    recall: dict[str, float | None]
    partial: bool

    def __str__(self) -> str:
        scope = f" among nodes of these {len(self.recall)} classes only" if self.partial else ""
        interval = f"95% interval {self.low:.1f} to {self.high:.1f}"
        lines = [f"Estimated accuracy{scope}: {self.accuracy:.1f}% ({interval}), {self.method}."]
        if self.partial:
            lines.append("Any node of another class gets a wrong label, and is not counted here.")
        lines.append(f"Always naming the commonest class scores {self.majority:.1f}%.")
        if self.low <= self.majority:
            lines[-1] += " These labels do not show that the model does better."
        worst = sorted(self.recall.items(), key=lambda pair: -1 if pair[1] is None else pair[1])
        cells = [f"{k} {'not measured' if v is None else f'{v:.0f}%'}" for k, v in worst[:_SHOWN]]
        more = f", and {len(worst) - _SHOWN} more" if len(worst) > _SHOWN else ""
        if any(value is not None for value in self.recall.values()):
            lines.append(f"Recall, lowest first: {', '.join(cells)}{more}.")
        return "\n".join(lines)


class Examples(NamedTuple):
    """A task's examples.

    Attributes:
        nodes: Their positions, ascending.
        y: Their classes as 0, 1, ...
        classes: Those classes' labels.
        new: Marks the classes that no known label has.
        partial: Whether the known classes are left out of the choice.
    """

    nodes: np.ndarray
    y: np.ndarray
    classes: pd.Index
    new: np.ndarray
    partial: bool


def estimate(
    classifier: Classifier, examples: Examples, transductive: bool, seed: int
) -> Estimate | None:
    """Hold out examples if there are enough, and otherwise known classes; or else return None."""
    y = examples.y
    if (np.bincount(y)[y] > 1).sum() >= max(_FEWEST_TESTS, len(y) / 2):
        return _from_examples(classifier, examples, transductive, seed)
    return _from_classes(classifier, examples, transductive, seed)


def _from_examples(
    classifier: Classifier, examples: Examples, transductive: bool, seed: int
) -> Estimate:
    nodes, y, classes, new, partial = examples
    counts, right = np.bincount(y), np.full(len(y), np.nan)
    shared = np.flatnonzero(counts[y] > 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # A small class is absent from some folds.
        splitter = StratifiedKFold(min(_FOLDS, counts.max()), shuffle=True, random_state=seed)
        folds = [shared[held] for _, held in splitter.split(shared, y[shared])]
    for held in folds:
        blind = _without(classifier, nodes[held], seed, rehearsed=bool(new.all()))
        rest = np.delete(np.arange(len(y)), held)
        chunks = blind.chunks(nodes[rest], y[rest], nodes[held], transductive, new)
        right[held] = np.concatenate([chunk.argmax(1) for chunk in chunks]) == y[held]
        if np.isfinite(right).sum() >= _ENOUGH_TESTS:
            break
    tested = np.isfinite(right)
    count, accuracy = int(tested.sum()), float(right[tested].mean())
    # Each fold learns from the others' labels, which up to doubles the variance of their mean.
    low, high = _wilson(accuracy, count / (1 + count / len(y)))
    means = pd.Series(100 * right).groupby(y).mean()
    recall = {str(c): None if np.isnan(m) else m for c, m in zip(classes, means, strict=True)}
    method = f"on {count} held-out labels. It holds for nodes like the labelled ones"
    if new.any() and not new.all():
        method += ", which are mostly of known classes; for a new class, see its recall"
    majority = 100 * float(np.bincount(y[tested]).max()) / count
    return Estimate(100 * accuracy, 100 * low, 100 * high, method, majority, recall, partial)


def _from_classes(
    classifier: Classifier, examples: Examples, transductive: bool, seed: int
) -> Estimate | None:
    graph, rng, counts = classifier.graph, np.random.default_rng(seed), np.bincount(examples.y)
    known = graph.classes.get_indexer(classes_with(graph, counts.max() + _QUERIES))
    if len(known) <= len(counts):
        return None
    drawn = {frozenset(rng.choice(known, len(counts), replace=False)) for _ in range(4 * _SPLITS)}
    y, answers = (np.arange(len(counts)).repeat(each) for each in (counts, _QUERIES))
    scores = []
    for classes in rng.permutation(sorted(map(sorted, drawn)))[:_SPLITS]:
        members = [np.flatnonzero(graph.y == each) for each in rng.permutation(classes)]
        blind, row = _without(classifier, np.concatenate(members), seed, rehearsed=True), []
        for _ in range(max(2, min(_EPISODES, 10**6 // len(graph)))):
            shuffled = [rng.permutation(each) for each in members]
            nodes = np.concatenate([each[:n] for each, n in zip(shuffled, counts, strict=True)])
            queries = np.concatenate([each[-_QUERIES:] for each in shuffled])
            chances = blind.probabilities(nodes, y, queries, transductive)
            row.append(100 * np.mean(chances.argmax(1).numpy() == answers))
        scores.append(row)
    mean, half = ro.interval(scores)
    assert half is not None
    method = "on known classes that were held out as if new. Yours may be easier or harder"
    interval, recall = (max(mean - half, 0), min(mean + half, 100)), map(str, examples.classes)
    return Estimate(
        mean, *interval, method, 100 / len(counts), dict.fromkeys(recall), examples.partial
    )


def _wilson(share: float, count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval. SciPy's takes no fractional count."""
    pull = 1.96**2 / count
    half = (pull * (share * (1 - share) + pull / 4)) ** 0.5
    low, high = ((share + pull / 2 + side * half) / (1 + pull) for side in (-1, 1))
    return max(low, 0), min(high, 1)


def _without(classifier: Classifier, nodes: np.ndarray, seed: int, rehearsed: bool) -> Classifier:
    """Return the classifier as it would be had these nodes no labels."""
    y = classifier.graph.y.copy()
    if (y[nodes] < 0).all():
        return classifier
    y[nodes] = -1
    return replace(classifier, graph=replace(classifier.graph, y=y)).trained(seed, rehearsed)
