"""Scores on paired episodes, as a table or as JSON."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def interval(scores: ArrayLike) -> tuple[float, float | None]:
    """Return the mean of ``[splits, episodes]`` scores and half its 95% t-interval.

    Episodes of one split share their classes and their model, so the splits count as the samples
    wherever there are several. A single score has no interval.
    """
    from scipy.special import stdtrit

    table = np.atleast_2d(np.asarray(scores, dtype=float))
    samples = table.mean(axis=1) if len(table) > 1 else table[0]
    if len(samples) < 2:
        return float(samples[0]), None
    error = samples.std(ddof=1) / np.sqrt(len(samples))
    return float(samples.mean()), float(stdtrit(len(samples) - 1, 0.975) * error)


@dataclass
class Report:
    """The scores of several methods on the same episodes.

    Attributes:
        scores: ``scores[method][measure]`` is ``[splits, episodes]``. The first method is the
            baseline of the paired gains, and the first measure is the headline.
        learners: Each method's trained learner on each split.
        history: Each method's rows of ``step``, ``loss`` and ``validation``.
    """

    scores: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    learners: dict[str, list[Any]] = field(default_factory=dict)
    history: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def results(self) -> list[dict[str, Any]]:
        """Return a row for each method: its headline measure, then the others under ``"more"``."""
        rows = []
        for method, measures in self.scores.items():
            headline, *others = measures
            row = {"method": method, **self._summary(method, headline, headline)}
            if others:
                row["more"] = {name: self._summary(method, name, "mean") for name in others}
            rows.append(row)
        return rows

    def to_json(self) -> str:
        return json.dumps({"results": self.results()})

    def __str__(self) -> str:
        baseline, measures = next(iter(self.scores.items()))
        blocks = []
        for measure in measures:
            rows = [("method", measure, f"gain over {baseline}", "range over splits")]
            digits = 2 if max(abs(s[measure]).mean() for s in self.scores.values()) > 5 else 4
            for method in self.scores:
                found = self._summary(method, measure, "mean")
                gain = _cell(found["gain"], found["gain_ci95"], f"+.{digits}f")
                spread = "{1:.{0}f} to {2:.{0}f}".format(digits - 1, *found["range"])
                mean = _cell(found["mean"], found["ci95"], f".{digits}f")
                rows.append((method, mean, "" if method == baseline else gain, spread))
            widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
            blocks.append("\n".join("".join(map(str.ljust, r, widths)).rstrip() for r in rows))
        splits, episodes = next(iter(measures.values())).shape
        over = "splits" if splits > 1 else "episodes"
        note = f"{splits} split(s) of {episodes} paired episodes; 95% intervals over the {over}."
        return "\n\n".join([*blocks, note])

    def _summary(self, method: str, measure: str, key: str) -> dict[str, Any]:
        scores = self.scores[method][measure]
        mean, half = interval(scores)
        gain, gain_half = interval(scores - next(iter(self.scores.values()))[measure])
        spread = [float(extreme(scores.mean(axis=1))) for extreme in (min, max)]
        return {key: mean, "ci95": half, "gain": gain, "gain_ci95": gain_half, "range": spread}


def _cell(mean: float, half: float | None, form: str) -> str:
    return f"{mean:{form}}" + ("" if half is None else f" ± {half:{form.lstrip('+')}}")
