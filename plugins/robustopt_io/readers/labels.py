"""Reads the labels of nodes."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from robustopt_io.content import suffix
from robustopt_io.readers import arrays
from robustopt_io.spelling import among, spelled
from robustopt_io.tables import names
from robustopt_io.tables.headers import headed
from robustopt_io.tables.keys import by_line, key_column, nodes, row_numbers
from robustopt_io.tables.several import single_labels
from robustopt_io.tables.table import Source, Table, opened, read_table

log = logging.getLogger(__name__)

_GAPS = ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N", "?"]


def read_labels(
    path: Source,
    *,
    columns: Sequence[str] | None = None,
    known: Sequence[Any] = (),
    multi_label: str | None = None,
    unlabelled: str | None = None,
) -> pd.Series:
    """Return each node's label, both as text. The label of an unlabelled node is missing.

    Args:
        path: A table, a DataFrame, a Series by node, or arrays
            with a label or a one-hot row for each node.
        columns: In a table, the column of labels, which that of nodes may precede.
        known: Ids from other files, which tell a header from data and show the nodes' column.
        multi_label: Of a cell with several labels, keep ``"all"`` as a set, the ``"first"``, or
            the ``"whole"`` text as one class.
        unlabelled: What stands for no label in a table, besides an empty cell. By default it is
            ``-1``, and among numbers also ``NA`` and its like.
    """
    if not isinstance(found := opened(path), Table) and suffix(found) in arrays.SUFFIXES:
        return _from_arrays(arrays.Arrays(found), multi_label)
    table = by_line(found if isinstance(found, Table) else read_table(found), known, columns)
    if table.cells.shape[1] < 2:
        raise ValueError(
            f"{table.path} has one column, where it needs a node and a label. Give --separator."
        )
    table = headed(table, 1, known, columns)
    chosen = [table.column(name) for name in columns or ()]
    if len(chosen) < 2:
        key = key_column(table, known, "--label-columns or --support-columns", chosen)
        chosen = [key, *(chosen or [_label_column(table, key)])]
    if len(set(chosen)) != 2:
        raise ValueError(f"Name two columns for the labels, not {list(columns or ())}.")
    ids = nodes(table, chosen[0], known)
    labels = single_labels(table, _given(table, chosen[1], unlabelled), multi_label)
    rows = pd.DataFrame({"node": ids, "label": labels})
    given = rows[rows.label != ""].drop_duplicates()
    if multi_label == "all":  # A node may also have a row for each of its labels.
        sets = given.groupby("node", sort=False).label.agg(lambda each: frozenset().union(*each))
        return sets.reindex(rows.node.unique()).rename(table.title(chosen[1]))
    if (again := given.node.duplicated()).any():
        node, label = given.loc[again.idxmax()]
        line = (given.node == node).idxmax()
        conflict = f"{node!r} is labelled {label!r}, but {given.label[line]!r} in line {line}"
        conflict += ". If a node may have several labels, give --multi-label all"
        raise table.error(again.idxmax(), conflict)
    spellings = given.label.drop_duplicates()
    if (again := spellings[spellings.str.len() > 1].str.casefold().duplicated()).any():
        problem = f"{spellings[again.idxmax()]!r} differs from another label only in letter case"
        raise table.error(again.idxmax(), f"{problem}. Spell them alike, or rename one")
    return given.set_index("node").label.reindex(rows.node.unique()).rename(table.title(chosen[1]))


def _label_column(table: Table, key: int) -> int:
    skipped = {key, *row_numbers(table)}
    every = others = [c for c in table.cells.columns if c not in skipped]
    # Beside a lone `x`, `y` is as likely a coordinate.
    usual = "label|class|type|category|group|target" + ("" if table.matching("x") else "|y")
    for pattern in names.LABEL, rf"(.*[ _-])?({usual})":
        if len(named := [c for c in table.matching(pattern) if c in others]) == 1:
            others = named
    if len(others) == 1 < len(every):
        # Gephi's `Label` is the name that a node is drawn with.
        labels = table.text(others[0])
        drawn = labels.is_unique and (len(labels) > 20 or "id" in table.title(key)[:2])
        drawn &= table.title(others[0]) == "label" and len(labels) > 5
        others = every if drawn or labels.equals(table.text(key)) else others
    if len(others) != 1:
        found = table.names[:30] if table.names else f"1 to {table.cells.shape[1]}"
        raise ValueError(
            f"{table.path} has the columns {found}. "
            "Say which holds the label, as in --label-columns type, or the node and the label, as "
            "in --label-columns 1,3. For --support, the option is --support-columns."
        )
    return others[0]


def _given(table: Table, column: int, unlabelled: str | None) -> pd.Series:
    """Return the labels, with ``""`` for a node that has none."""
    labels = spelled(table.text(column))
    if unlabelled is not None:
        return labels.mask(among(labels, spelled([unlabelled.strip()])), "")
    gaps, minus = among(labels, _GAPS), among(labels, ["-1", "-1.0"])
    rest = labels[~gaps & ~minus & (labels != "")].drop_duplicates()
    if minus.any() and (rest.str.fullmatch(r"\+?1").all() or rest.str.match(r"-\d").any()):
        raise table.error(
            labels.index[minus.argmax()],
            "-1 may be a class here, or mean no label. Give --unlabelled '' to keep it as a "
            "class, or --unlabelled -1",
        )
    missing = minus | (gaps & bool(len(rest) and rest.str.fullmatch(r"-?[\d.]+").all()))
    if missing.any():
        message = "%s: %d node(s) with a label such as %r count as unlabelled; see --unlabelled."
        log.warning(message, table.path, missing.sum(), labels[missing].iloc[0])
    return labels.mask(missing, "")


def _from_arrays(found: arrays.Arrays, multi_label: str | None) -> pd.Series:
    array = found.require(arrays.LABELS, "labels")
    if array.ndim == 2 and 1 not in array.shape:
        members = sp.csr_array(array) != 0
        counts = members.sum(axis=1)
        if multi_label == "all":
            rows = np.split(members.indices.astype(str), members.indptr[1:-1])
            return pd.Series([frozenset(row.tolist()) or None for row in rows], found.ids(), object)
        if counts.max() > 1:
            raise ValueError(
                f"{found.path}, row {counts.argmax()}: a node has several labels. To predict sets, "
                "give --multi-label all."
            )
        array = np.where(counts, members @ np.arange(array.shape[1]), -1)
    labels, ids = spelled(array.ravel()), found.ids()
    if ids is not None and len(ids) != len(labels):
        raise ValueError(f"{found.path} has {len(ids)} ids for {len(labels)} labels.")
    labels = labels.astype("string").mask(among(labels, ["-1", "-1.0", ""]))
    return labels if ids is None else labels.set_axis(ids)
