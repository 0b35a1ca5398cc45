"""Reads the labels of nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from robustopt_graph.files import arrays
from robustopt_graph.files.several import single_labels
from robustopt_graph.files.tables import File, Table, read_table, suffix


def read_labels(
    path: File | Table,
    *,
    columns: Sequence[str] | None = None,
    known: Sequence[Any] = (),
    multi_label: str | None = None,
) -> pd.Series:
    """Return each node's label, both as text. The label of an unlabelled node is missing.

    Args:
        path: A table, or arrays with a label or a one-hot row for each node.
        columns: In a table, the column of nodes and that of labels.
        known: Ids from other files, which tell a header from data.
        multi_label: Of a cell with several labels, keep the ``"first"`` or the ``"whole"``.
    """
    if not isinstance(path, Table) and suffix(path) in arrays.SUFFIXES:
        return _from_arrays(arrays.Arrays(path))
    table = path if isinstance(path, Table) else read_table(path)
    if table.cells.shape[1] < 2:
        raise ValueError(f"{table.path} has one column, where it needs a node and a label.")
    table = table.headed(1, known, named=not all(map(str.isdigit, columns or ())))
    chosen = [table.column(name) for name in columns] if columns else _columns(table)
    if len(set(chosen)) != 2:
        raise ValueError(f"Name two columns for the labels, not {list(columns or ())}.")
    labels = single_labels(table, table.text(chosen[1]), multi_label)
    rows = pd.DataFrame({"node": table.nodes(chosen[0], known), "label": labels})
    given = rows[rows.label != ""].drop_duplicates()
    if (again := given.node.duplicated()).any():
        node, label = given.loc[again.idxmax()]
        line = (given.node == node).idxmax()
        conflict = f"{node!r} is labelled {label!r}, but {given.label[line]!r} in line {line}"
        raise table.error(again.idxmax(), conflict)
    spellings = given.label.drop_duplicates()
    if (again := spellings[spellings.str.len() > 1].str.casefold().duplicated()).any():
        problem = f"{spellings[again.idxmax()]!r} differs from another label only in letter case"
        raise table.error(again.idxmax(), f"{problem}. Spell them alike, or rename one")
    return given.set_index("node").label.reindex(rows.node.unique()).rename(table.title(chosen[1]))


def _columns(table: Table) -> list[int]:
    others = [c for c in table.cells.columns if c != table.key and c not in table.matching("")]
    for pattern in "labels?|class", r"(.*[ _-])?(label|class|type|category|group|target|y)":
        if len(named := [c for c in table.matching(pattern) if c in others]) == 1:
            others = named
    if len(others) != 1:
        raise ValueError(
            f"{table.path} has the columns {table.names or len(others) + 1}. Say which hold the "
            "node and the label, as in --label-columns id,type or --label-columns 1,3."
        )
    return [table.key, *others]


def _from_arrays(found: arrays.Arrays) -> pd.Series:
    array = found.require(arrays.LABELS, "labels")
    if array.ndim == 2 and 1 not in array.shape:
        members = sp.csr_array(array) != 0
        counts = members.sum(axis=1)
        if counts.max() > 1:
            raise ValueError(f"{found.path}, row {counts.argmax()}: a node has several labels.")
        array = np.where(counts, members @ np.arange(array.shape[1]), -1)
    labels, ids = pd.Series(array.ravel()).convert_dtypes(), found.ids()
    if ids is not None and len(ids) != len(labels):
        raise ValueError(f"{found.path} has {len(ids)} ids for {len(labels)} labels.")
    labels = labels.astype("string").mask(labels.isin([-1, ""]))
    return labels if ids is None else labels.set_axis(ids)
