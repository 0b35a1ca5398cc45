"""Prints comparisons as Markdown."""

import numpy as np

import robustopt as ro


def gains_table(*reports: ro.Report, rival: str | None = None) -> str:
    """Return the first row's scores and the other rows' paired gains, with 95% intervals.

    Args:
        reports: Results of `compare` with the same first row. Each measure gives a column. A
            micro-F1 is left out where it equals the accuracy, as it does with one class a node.
        rival: A row to set against the best of the rows above it, in one more row.
    """
    columns = {
        measure: {name: scores[measure] for name, scores in report.scores.items()}
        for report in reports
        for measure in report.measures
    }
    for measure in [measure for measure in columns if "micro-F1" in measure]:
        twin = columns[measure.replace("micro-F1", "accuracy")]
        if all(np.allclose(scores, twin[name]) for name, scores in columns[measure].items()):
            del columns[measure]
    base, *others = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [["", *columns], ["---"] * (len(columns) + 1)]
    rows.append([base, *(_cell(column[base], ".1f") for column in columns.values())])
    for name in others:
        gains = (_cell(c[name] - c[base], "+.1f") if name in c else "" for c in columns.values())
        rows.append([name, *gains])
    if rival is not None:
        rows.append(
            [f"{rival} over the best above it", *(_lead(c, rival) for c in columns.values())]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _lead(column: dict[str, np.ndarray], rival: str) -> str:
    names = list(column)
    best = max((column[name] for name in names[: names.index(rival)]), key=np.mean)
    return _cell(column[rival] - best, "+.1f")


def _cell(scores: np.ndarray, form: str) -> str:
    mean, half = ro.interval(scores)
    return f"{mean:{form}}" + ("" if half is None else f" ± {half:.1f}")
