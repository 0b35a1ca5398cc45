"""Scores on paired episodes, as a table or as JSON."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_SIDE_BY_SIDE = 4
"""More measures than this get a table each."""


def interval(scores: ArrayLike) -> tuple[float, float | None]:
    """Return the mean of ``[splits, episodes]`` scores and half its 95% t-interval.

    Episodes of one split share their classes and their model, so the splits count as the samples
    wherever there are several. A single score has no interval. NaN marks an episode to which a
    measure does not apply.
    """
    from scipy.special import stdtrit

    samples = _samples(scores)
    if len(samples) < 2:
        return float(samples[0]), None
    error = samples.std(ddof=1) / np.sqrt(len(samples))
    return float(samples.mean()), float(stdtrit(len(samples) - 1, 0.975) * error)


@dataclass
class Report:
    """The scores of several methods on the same episodes. ``a | b`` joins two reports.

    Attributes:
        scores: ``scores[method][measure]`` is ``[splits, episodes]``. The first method is the
            baseline of the paired gains, and the first measure is the headline.
        learners: Each method's trained learner on each split.
        history: Each method's rows of ``step``, ``loss``, ``validation`` and ``radius``.
        baselines: The headline scores, on the same episodes, of rules that need no training.
    """

    scores: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    learners: dict[str, list[Any]] = field(default_factory=dict)
    history: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    baselines: dict[str, np.ndarray] = field(default_factory=dict)

    def __or__(self, other: "Report") -> "Report":
        return Report(*(mine | vars(other)[name] for name, mine in vars(self).items()))

    @property
    def measures(self) -> list[str]:
        """The names of the measures, the headline first."""
        return list(dict.fromkeys(name for scores in self.scores.values() for name in scores))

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
        headline = self.measures[0]
        rules = [{"method": n, **self._summary(n, headline, headline)} for n in self.baselines]
        return json.dumps({"results": self.results(), "baselines": rules})

    def __str__(self) -> str:
        baseline, measures = next(iter(self.scores)), self.measures
        splits, episodes = self.scores[baseline][measures[0]].shape
        over = "splits" if splits > 1 else "episodes"
        note = f"{splits} split(s) of {episodes} paired episodes; 95% intervals over the {over}."
        complete = all(len(scores) == len(measures) for scores in self.scores.values())
        if not (complete and 1 < len(measures) <= _SIDE_BY_SIDE):
            return "\n\n".join([*(_aligned(self._rows(name)) for name in measures), note])
        columns = [self._rows(name) for name in measures]
        rows = [("method", measures[0], "worst tenth", *measures[1:])]
        for cells in list(zip_longest(*columns, fillvalue=("",) * 5))[1:]:
            first, *others = (f"{mean} ({gain})" if gain else mean for _, mean, _, gain, _ in cells)
            rows.append((cells[0][0], first, cells[0][2], *others))
        note += f" Brackets hold the gain over {baseline}." * (len(rows) > 2)
        return "\n\n".join(filter(None, [_aligned(rows), note, self._conclusion()]))

    def _rows(self, measure: str) -> list[tuple[str, ...]]:
        is_headline = measure == self.measures[0]
        methods = [method for method, scores in self.scores.items() if measure in scores]
        methods += self.baselines if is_headline else []
        found = {method: self._summary(method, measure, "mean") for method in methods}
        digits = 2 if max(abs(each["mean"]) for each in found.values()) > 5 else 4
        titles = "worst tenth" * is_headline, f"gain over {methods[0]}", "range over splits"
        rows: list[tuple[str, ...]] = [("method", measure, *titles)]
        for method, each in found.items():
            gain = _cell(each["gain"], each["gain_ci95"], f"+.{digits}f")
            spread = "{1:.{0}f} to {2:.{0}f}".format(digits - 1, *each["range"])
            mean = _cell(each["mean"], each["ci95"], f".{digits}f")
            worst = f"{each['worst_tenth']:.{digits - 1}f}" if is_headline else ""
            rows.append((method, mean, worst, "" if method == methods[0] else gain, spread))
        return rows

    def _conclusion(self) -> str:
        """Say how the last method stands to the first that was trained."""
        *others, last = self.scores
        if not others:
            return ""
        rival, parts = next((name for name in others if name != "untrained"), others[0]), []
        for measure in self.measures:
            gain, half = interval(self.scores[last][measure] - self.scores[rival][measure])
            side = f"{abs(gain):.3g} {'higher' if gain > 0 else 'lower'}"
            parts.append(f"{side if abs(gain) > (half or 0) else 'level'} on {measure}")
        return f"Beside {rival}, {last} is {', '.join(parts[:-1])} and {parts[-1]}."

    def _summary(self, method: str, measure: str, key: str) -> dict[str, Any]:
        scores = self.scores[method][measure] if method in self.scores else self.baselines[method]
        first = next(each[measure] for each in self.scores.values() if measure in each)
        mean, half = interval(scores)
        gain, gain_half = interval(scores - first)
        means = _samples(scores) if len(scores) > 1 else [mean]
        spread = [float(min(means)), float(max(means))]
        summary = {key: mean, "ci95": half, "gain": gain, "gain_ci95": gain_half, "range": spread}
        if measure == self.measures[0]:
            ranked = np.sort(scores[~np.isnan(scores)])[:: -1 if measure == "loss" else 1]
            summary["worst_tenth"] = float(ranked[: -(-len(ranked) // 10)].mean())
        return summary


def _samples(scores: ArrayLike) -> np.ndarray:
    table = np.ma.masked_invalid(np.atleast_2d(np.asarray(scores, dtype=float)))
    return (table.mean(axis=1) if len(table) > 1 else table[0]).compressed()


def _cell(mean: float, half: float | None, form: str) -> str:
    return f"{mean:{form}}" + ("" if half is None else f" ± {half:{form.lstrip('+')}}")


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) + 3 * any(column) for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)
