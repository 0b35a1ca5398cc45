"""Keeps the labels out of a table of features."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

log = logging.getLogger(__name__)

_EVIDENCE = 20
"""Nodes outside the largest class, from which a perfect match is no coincidence."""


def leaking(
    frame: pd.DataFrame, labels: Sequence[pd.Series], source: Any, trusted: Collection[Any] = ()
) -> np.ndarray:
    """Return a mask of the columns that hold labels, and log their names.

    Args:
        frame: Raw columns, indexed by node.
        labels: Labels by node. Each series is named as the column that it came from.
        source: What to call the table in messages.
        trusted: Columns that the user chose, which only their name can rule out.
    """
    names = pd.Index([str(name).casefold() for name in frame.columns])
    found = names.isin(["label", "labels"])
    for given in labels:
        known = given.dropna().astype(str).str.casefold()
        known = known[known.index.isin(frame.index)]
        title = str(given.name).casefold()
        # A name such as `0` or `y` may mean another thing in another file.
        found |= (names == title) & (len(title) > 1 and not title.isdigit())
        found |= names.isin([f"{title}_{label}" for label in known.unique()])
        if not len(known):
            continue
        rows, y = frame.loc[known.index], pd.factorize(known)[0]
        worded = known.str.contains(r"[^\d.\-]").all() and not known.isin(["true", "false"]).any()
        outside = len(y) - np.bincount(y).max()
        # Values that occur once, as measurements do, would be recoded by any column of reals.
        measured = y.max() >= max(_EVIDENCE, len(y) / 2)
        ample = outside >= _EVIDENCE and not measured
        for position, (name, cells) in enumerate(rows.items()):
            named = names[position] == title
            if found[position] or (name in trusted and not named):
                continue
            found[position] = ((worded or named or measured) and _repeats(cells, known)) or (
                ample and _recodes(cells, y)
            )
    if found.any():
        message = "%s: left out %s, which would give the labels away."
        log.warning(message, source, frame.columns[found].tolist())
    return found


def _repeats(cells: pd.Series, labels: pd.Series) -> bool:
    """Do the cells spell the labels, apart from a few corrections?"""
    pairs = zip(cells.iloc[:200].tolist(), labels.iloc[:200].tolist(), strict=True)
    same = [str(cell).strip().casefold().split("|")[0] == label for cell, label in pairs]
    return bool(np.mean(same) >= 0.9)


def _recodes(cells: pd.Series, y: np.ndarray) -> bool:
    """Does each class have one value, and each value one class?"""
    codes, values = pd.factorize(cells.astype(str), use_na_sentinel=False)
    return bool(len(values) == y.max() + 1 and (codes == y).all())
