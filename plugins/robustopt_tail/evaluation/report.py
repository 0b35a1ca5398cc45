"""Before and after on the user's own graph, beside the neighbour mean."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

import robustopt as ro
from robustopt_tail.baselines import Additive
from robustopt_tail.evaluation.classification import overlaps
from robustopt_tail.evaluation.links import HeldOutLinks
from robustopt_tail.origin import remembers_links
from robustopt_tail.problem import Base, Method, Problem, Similarity

log = logging.getLogger(__name__)

Scores = dict[str, dict[str, np.ndarray]]
"""By row and by measure, a score in percent for each link or node."""

_REMEMBERED = (
    "These vectors were made from the links that are held out, so the scores on links favour "
    "whichever row remembers them best, and are no forecast. For a fair test, report with --base."
)


@dataclass(frozen=True)
class Comparison:
    """The scores of the given vectors, their neighbours' mean and the refined ones.

    Attributes:
        scores: On held-out links, and on the labels of tails.
        remembered: The vectors were made from the links that are held out.
    """

    scores: Scores
    remembered: bool

    @classmethod
    def of(
        cls,
        problem: Problem,
        method: Method,
        tails: np.ndarray,
        y: np.ndarray | None,
        similarity: Similarity,
        base: Base | None,
        seed: int,
    ) -> "Comparison":
        """Score a method that gave these ``tails``. A part that cannot be scored is logged.

        Args:
            problem: The graph and the vectors.
            method: Runs again, without the links that are held out.
            tails: What it gave on the whole graph.
            y: Each node's class or -1, if any are known.
            similarity: How links are ranked.
            base: Made the vectors, and makes them afresh without those links.
            seed: Decides everything random.
        """
        parts = {"links": lambda: _on_links(problem, method, similarity, base, seed)}
        if y is not None:
            parts["labels"] = lambda: _on_labels(problem, tails, y)
        scores: Scores = {}
        for subject, part in parts.items():
            try:
                for name, row in part().items():
                    scores.setdefault(name, {}).update(row)
            except ValueError as error:
                log.warning("There is no report on %s. %s", subject, error)
        return cls(scores, base is None and remembers_links(problem))

    def summary(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Return each mean, and its paired gain with a 95% interval over the links or the nodes."""
        found: dict[str, dict[str, dict[str, Any]]] = {name: {} for name in self.scores}
        for name, row in self.scores.items():
            for measure, values in row.items():
                gain, half = ro.interval((values - self.scores["Before"][measure])[:, None])
                found[name][measure] = {"score": values.mean(), "gain": gain, "gain_ci95": half}
        return found

    def text(self) -> str:
        """Return the `summary` as a table."""
        cells = {
            name: {measure: _cell(name, **entry) for measure, entry in row.items()}
            for name, row in self.summary().items()
        }
        if not cells:
            return "Nothing could be scored."
        return pd.DataFrame(cells).to_string() + f"\n{_REMEMBERED}" * self.remembered


def _cell(name: str, score: float, gain: float, gain_ci95: float | None) -> str:
    margin = "" if gain_ci95 is None else f" ± {gain_ci95:.1f}"
    return f"{score:.1f}" + ("" if name == "Before" else f" ({gain:+.1f}{margin})")


def _on_links(
    problem: Problem, method: Method, similarity: Similarity, base: Base | None, seed: int
) -> Scores:
    held = HeldOutLinks.of(problem.graph, np.random.default_rng([1, seed]), problem.max_degree)
    x = problem.x if base is None else base(held.graph, seed)
    rest = replace(problem, links=held.graph.adjacency, x=x)
    return _rows(rest, method(rest, seed), lambda vectors: held.each(vectors, similarity))


def _on_labels(problem: Problem, tails: np.ndarray, y: np.ndarray) -> Scores:
    """Fit a classifier on the labelled heads, and score the labelled tails."""
    labels = y[:, None] == np.arange(y.max() + 1)

    def score(x: np.ndarray) -> dict[str, np.ndarray]:
        right, either, _ = overlaps(x, labels, problem.heads, problem.tails)
        return {"accuracy": 100 * right / either}

    return _rows(problem, tails, score)


def _rows(
    problem: Problem, tails: np.ndarray, score: Callable[[np.ndarray], dict[str, np.ndarray]]
) -> Scores:
    rows = {"Neighbour mean": Additive()(problem), "After": tails}
    return {
        "Before": score(problem.x),
        **{k: score(problem.with_tails(v)) for k, v in rows.items()},
    }
