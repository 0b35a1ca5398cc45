"""Tells what kind of target some labels are: classes, sets of labels, or measurements."""

from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd


def are_sets(labels: Collection[Any]) -> bool:
    return any(isinstance(label, frozenset) for label in labels)


def members(labels: Collection[Any]) -> tuple[np.ndarray, pd.Index]:
    """Return a column of 0 and 1 for each label in any of the sets, with those labels."""
    sets = [label if isinstance(label, frozenset) else [label] for label in labels]
    names = sorted(
        {name for each in sets for name in each}, key=lambda name: (str(type(name)), name)
    )
    if not names:
        raise ValueError("Every set of labels is empty, so there is nothing to predict.")
    columns = pd.Index(names, dtype=object, tupleize_cols=False)
    table, places = (
        np.zeros((len(sets), len(names)), np.float32),
        {n: i for i, n in enumerate(names)},
    )
    for row, each in zip(table, sets, strict=True):
        row[[places[name] for name in each]] = 1
    return table, columns.infer_objects()


def chosen_sets(chances: pd.DataFrame) -> pd.DataFrame:
    """Return each node's labels that are likelier than not, and the chance that all are right."""
    values = chances.to_numpy(float)
    labels = [frozenset(chances.columns[row]) for row in values >= 0.5]
    confidence = np.maximum(values, 1 - values).prod(1)
    return pd.DataFrame({"node": chances.index, "label": labels, "confidence": confidence})


def as_numbers(labels: Collection[Any]) -> np.ndarray:
    """Return finite numbers, from numbers or from their text."""
    given = pd.Series(list(labels), dtype=object)
    text = given.map(lambda v: v.replace(",", ".") if isinstance(v, str) and _is_decimal(v) else v)
    values = pd.to_numeric(text.where(text.map(np.isscalar)), errors="coerce").to_numpy(float)
    if not np.isfinite(values).all():
        raise ValueError(f"The target {given[np.isfinite(values).argmin()]!r} is no finite number.")
    return values


def _is_decimal(text: str) -> bool:
    """A comma before three digits may mark thousands instead."""
    return text.count(",") == 1 and len(text.partition(",")[2]) != 3


def refuse_measurements(labels: Collection[Any], remedy: str) -> None:
    """Refuse numbers of which many occur once, unless they are whole and close, as codes are."""
    if not len(labels) or not all(isinstance(label, Real) for label in set(labels)):
        return
    values, counts = np.unique(np.array(labels, float), return_counts=True)
    are_fractions = (values != values.round()).any() and len(values) >= 5
    are_counts = len(values) >= 20 and np.ptp(values) > 3 * len(values)
    if (are_fractions or are_counts) and (counts == 1).mean() >= 0.3:
        raise ValueError(
            f"The {len(labels)} labels are {len(values)} different numbers, from {values[0]:g} to "
            f"{values[-1]:g}. They look like measurements, and not like classes. {remedy}"
        )
