"""Finds cells that hold several labels, such as ``Comedy|Drama``."""

import re
from collections import Counter

import pandas as pd

from robustopt_io.tables.table import Table

_LIST = r"""[|;,]|['"]\s+['"]"""
_PHRASE = r"[/+\s]"


def single_labels(table: Table, labels: pd.Series, multi_label: str | None) -> pd.Series:
    """Return for each cell a set of ``"all"`` its labels, the ``"first"``, or the ``"whole"`` text.

    Without that choice, cells that combine the same few labels in several ways are refused.
    """
    if multi_label not in (None, "all", "first", "whole"):
        raise ValueError(f"multi_label is 'all', 'first' or 'whole', not {multi_label!r}.")
    if multi_label == "whole":
        return labels
    parts = {cell: _split(cell, _LIST) for cell in labels.unique()}
    uses = Counter(part for found in parts.values() for part in set(found))
    mixed = [c for c, found in parts.items() if len(found) > 1 and min(uses[p] for p in found) > 1]
    # A space or a slash is usually part of a name, so it takes more evidence.
    words = {cell: _split(cell, _PHRASE) for cell, found in parts.items() if len(found) == 1}
    phrases = {c: w for c, w in words.items() if len(w) > 1 and all(p in uses for p in w)}
    if len(phrases) >= 3:
        parts, mixed = parts | phrases, [*mixed, *phrases]
    if multi_label == "all":
        return labels.astype(object).map({c: frozenset(found) or "" for c, found in parts.items()})
    if multi_label == "first":
        return labels.map({cell: [*found, ""][0] for cell, found in parts.items()})
    if mixed:
        raise table.error(
            labels.isin(mixed).idxmax(),
            f"{labels[labels.isin(mixed)].iloc[0]!r} looks like several labels, and the cells "
            f"would make {len(parts.keys() - {''})} classes. Give --multi-label all to predict "
            "sets, --multi-label first to keep each node's first label, or --multi-label whole to "
            "make each combination a class",
        )
    return labels


def _split(cell: str, marks: str) -> list[str]:
    listed = cell[:1] + cell[-1:] in ("[]", "{}")
    parts = map(str.strip, re.split(marks, cell[1:-1] if listed else cell))
    return [name for part in parts if (name := part.strip("'\" ") if listed else part)]
