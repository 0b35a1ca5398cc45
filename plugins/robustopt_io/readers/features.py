"""Reads files of features, raw tables among them, and joins them by their ids."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import pandas as pd
import scipy.sparse as sp

import robustopt as ro
from robustopt_io.content import File
from robustopt_io.encoding import encode, side_by_side
from robustopt_io.graph import Matrix
from robustopt_io.ids import in_order, matched
from robustopt_io.leaks import leaking
from robustopt_io.readers.vectors import Vectors, keyed, read_vectors
from robustopt_io.spelling import spelled, spelled_index
from robustopt_io.tables.cells import typed
from robustopt_io.tables.table import Source, Table, opened

Sources: TypeAlias = Source | Sequence[Source]
Columns: TypeAlias = Sequence[str] | Sequence[Sequence[str]] | None


def read_features(
    files: Sources,
    nodes: Sequence[Any] | pd.Index,
    *,
    columns: Columns = None,
    categories: Sequence[str] | None = None,
    labels: Sequence[pd.Series] = (),
) -> Vectors:
    """Return the features of every node that the files name, side by side.

    Args:
        files: One or several tables with raw columns, JSON lists of feature ids, files of arrays,
            or DataFrames indexed by node. A node that one of them lacks gets zeros there.
        nodes: The graph's ids, which the files' must mostly match. They are compared as text.
        columns: In a table, the column of ids, then any others to keep. Give one list for all
            the files, or one for each.
        categories: Columns whose cells are categories, even if they look like numbers.
        labels: Labels by node, as `read_labels` returns them. Their columns are left out.
    """
    found = open_features(files, pd.Index(nodes).astype(str), columns)
    ids = in_order(found[0].ids.append([file.ids for file in found[1:]]).unique())
    return joined(found, ids, categories, labels)


class FeatureFile:
    """A file whose ids are known, and whose raw columns are not yet encoded."""

    def __init__(self, source: Source, nodes: pd.Index, columns: Sequence[str] | None) -> None:
        self._chosen = len(columns or ()) > 1
        self._content: Any = source if isinstance(source, pd.DataFrame) else opened(source)
        self.path: File = "The DataFrame of features"
        if isinstance(source, pd.DataFrame):
            frame = source.set_index(columns[0]) if columns else source
            self._content = frame[list(columns[1:])] if columns and self._chosen else frame
            ids, rows = spelled_index(frame.index.to_flat_index()), len(frame)
            if ids.has_duplicates:
                raise ValueError(f"{self.path} has node {ids[ids.duplicated()][0]!r} twice.")
        elif isinstance(self._content, Table):
            self._content, ids, self._kept = keyed(self._content, columns, nodes)
            self.path, rows = self._content.path, len(ids)
        else:
            self.path, self._content = self._content, read_vectors(self._content)
            ids, rows = self._content.ids, self._content.matrix.shape[0]
        self.ids = matched(self.path, ids, rows, nodes)

    @property
    def names(self) -> list[str]:
        """What the user may call the raw columns."""
        if isinstance(self._content, Table):
            return [*(self._content.names or ()), *(str(column + 1) for column in self._kept)]
        return [str(name).casefold() for name in getattr(self._content, "columns", ())]

    def vectors(self, categories: Sequence[str], labels: Sequence[pd.Series]) -> Vectors:
        """Return the rows as numbers, without the columns that hold labels."""
        content = self._content
        if isinstance(content, Vectors):
            return content
        categories = [name for name in categories if name in self.names]
        if isinstance(content, Table):
            frame, named = self._typed(content, categories, labels), content.names is not None
        else:
            frame, named = content.set_axis(self.ids), True
            frame = frame.loc[:, ~leaking(frame, labels, self.path)]
            frame = frame.astype({n: "category" for n in frame if str(n).casefold() in categories})
        matrix, names = encode(frame, self.path)
        return Vectors(self.ids, matrix, names if named else None)

    def _typed(
        self, table: Table, categories: list[str], labels: Sequence[pd.Series]
    ) -> pd.DataFrame:
        titles = [table.title(column) for column in self._kept]
        raw = table.cells[self._kept].set_axis(titles, axis=1).set_axis(self.ids)
        for place in np.flatnonzero(raw.columns.isin([given.name for given in labels])):
            raw.isetitem(place, spelled(table.text(self._kept[place])).to_numpy(object))
        leaks = leaking(raw, labels, self.path, trusted=titles if self._chosen else ())
        kept = [column for column, leak in zip(self._kept, leaks, strict=True) if not leak]
        coded = {table.column(name) for name in categories}
        if not self._chosen:
            # Another id is a code and no amount: it groups the nodes, or else says nothing.
            coded |= {c for c in kept if re.fullmatch(r"(.*[ _:-])?id", table.title(c)[:80])}
        frame = typed(table, kept, coded).reindex(table.cells.index)
        return frame.set_axis([table.title(column) for column in kept], axis=1).set_axis(self.ids)


def listed(files: Sources | None) -> list[Source]:
    """Return none, one or several sources as a list."""
    if files is None:
        return []
    return list(files) if isinstance(files, list | tuple) else [cast(Source, files)]


def open_features(files: Sources, nodes: pd.Index, columns: Columns) -> list[FeatureFile]:
    """Read the files as far as their ids."""
    sources = listed(files)
    if not sources:
        raise ValueError("Give at least one file of features.")
    lists: list[Any] = [columns] if not columns or isinstance(columns[0], str) else list(columns)
    if len(lists) not in (1, len(sources)):
        raise ValueError(
            f"--feature-columns is given {len(lists)} times for {len(sources)} file(s). Give it "
            "once for all of them, or once for each."
        )
    lists = lists * len(sources) if len(lists) == 1 else lists
    return [FeatureFile(file, nodes, chosen) for file, chosen in zip(sources, lists, strict=True)]


def joined(
    files: Sequence[FeatureFile],
    ids: pd.Index,
    categories: Sequence[str] | None,
    labels: Sequence[pd.Series],
) -> Vectors:
    """Return the files' features side by side, in the order of ``ids``."""
    categories = [name.strip().casefold() for name in categories or ()]
    known = [name for file in files for name in file.names]
    for name in categories:
        if name not in known:
            raise ValueError(
                f"--categories: no table has a column {name!r}. {ro.hint(name, known)}"
            )
    parts = [file.vectors(categories, labels) for file in files]
    blocks = [
        _arranged(part.matrix, file.ids.get_indexer(ids))
        for file, part in zip(files, parts, strict=True)
    ]
    names = [part.names for part in parts if part.names is not None]
    every = names[0].append(names[1:]) if len(names) == len(parts) else None
    return Vectors(ids, side_by_side(blocks), every)


def _arranged(matrix: Matrix, rows: np.ndarray) -> Matrix:
    """Return the rows of a matrix, with zeros where a row is -1."""
    (found,) = np.nonzero(rows >= 0)
    places = np.ones(len(found), np.float32), (found, rows[found])
    return sp.csr_array(places, shape=(len(rows), matrix.shape[0])) @ matrix
