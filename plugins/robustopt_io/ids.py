"""Matches the ids of one file with those of another."""

import numpy as np
import pandas as pd

from robustopt_io.content import File


def row_ids(source: File, rows: int, nodes: pd.Index) -> pd.Index:
    """Return ids for rows that have none: they count from 0, or from 1 if the nodes do."""
    for first in 0, 1:
        if nodes.isin(ids := pd.RangeIndex(first, first + rows).astype(str)).all():
            return ids
    raise ValueError(
        f"{source} has no ids, so its {rows} rows must be the nodes 0 to {rows - 1}, or 1 to "
        f"{rows}. But the graph has a node {nodes.difference(ids)[-1]!r}."
    )


def in_order(ids: pd.Index) -> pd.Index:
    """Sort ids, so that the order of a file's rows changes nothing; 9 comes before 10."""
    ids = ids.astype(str).sort_values()
    return ids[np.argsort(ids.str.len(), kind="stable")]


def matched(path: File, owners: pd.Index | None, rows: int, ids: pd.Index) -> pd.Index:
    """Return the ids of a file's rows, if they are the graph's."""
    if owners is None:
        return row_ids(path, rows, ids)
    if 2 * (shared := owners.isin(ids).sum()) < max(min(len(owners), len(ids)), 1):
        raise ValueError(
            f"{path}: only {shared} of its {len(owners)} ids are in the graph. They look like "
            f"{owners.difference(ids)[:3].tolist()}, and the graph's like {ids[:3].tolist()}."
        )
    return owners
