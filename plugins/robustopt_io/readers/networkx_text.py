"""Reads the text that NetworkX writes: edges with a dict of attributes, and adjacency lists."""

import re

import numpy as np
import pandas as pd

from robustopt_io.content import File
from robustopt_io.layout import stated
from robustopt_io.spelling import spelled
from robustopt_io.tables.names import name_of
from robustopt_io.tables.table import Table

_DICT = re.compile(r"[ \t,;|]\{(?:\}|'[^'\n]*': )")
_REMEDY = "Write the graph with nx.to_pandas_edgelist(graph).to_csv(path)"


def has_attributes(text: str) -> bool:
    """Does one of the first rows end in a dict, as in ``0 1 {'weight': 2}``?"""
    rows = text.lstrip().split("\n", 3)[:3]
    return any(row.rstrip().endswith("}") and _DICT.search(row) for row in rows)


def attributed(text: str, path: File, weight: str | None) -> Table:
    """Return the ends, and the attribute of weights if any edge has it. Nothing is evaluated."""
    name = "weight" if weight in (None, "none") else name_of(str(weight))
    # NumPy's scalars are written as in `np.float64(0.5)`.
    value = re.compile(rf"(?:\{{|, )'{re.escape(name)}': (?:np\.\w+\()?([^,)}}]*)", re.IGNORECASE)
    rows, weighted = {}, False
    for line, row in enumerate(text.split("\n"), 1):
        if not (row := row.strip()) or (row.startswith("#") and not row.endswith("}")):
            continue
        start = _DICT.search(row)
        ends = row[: start.start()].split(start[0][0]) if start else []
        if start is None or len(ends) != 2 or not row.endswith("}"):
            raise ValueError(
                f"{path}, line {line}: it is not two nodes and a dict. A multiline adjacency "
                f"list, or names that hold the separator, cannot be read. {_REMEDY}."
            )
        found = value.search(row, start.start())
        rows[line], weighted = [*ends, found[1] if found else "1"], weighted or bool(found)
    cells = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
    return Table(path, cells.iloc[:, : 2 + weighted], ["source", "target", name][: 2 + weighted])


def adjacency_lists(text: str, path: File) -> tuple[np.ndarray, pd.Index]:
    """Return ``[2, edges]`` positions and the ids, from rows of a node and its neighbours."""
    if has_attributes(text):
        raise ValueError(f"{path} holds attributes, which an adjacency list does not. {_REMEDY}.")
    mark = stated(path).separator
    cell = re.compile(
        r"[^\s,;]+" if mark is None else r"\S+" if mark == " " else f"[^{re.escape(mark)}]+"
    )
    # NetworkX starts the file with its command line, and no space after the sign.
    lines = re.sub(r"\A#.*\n(?=\n\n)", "", text).split("\n")
    rows = [[row[0].removesuffix(":"), *row[1:]] for row in map(cell.findall, lines) if row]
    names = spelled(pd.Series([name for row in rows for name in row], dtype=str))
    refuse_fragments(names, path)
    codes, ids = pd.factorize(names)
    sizes = np.array([len(row) for row in rows], int)
    starts = sizes.cumsum() - sizes
    return np.stack([codes[starts].repeat(sizes - 1), np.delete(codes, starts)]), ids.astype(str)


def refuse_fragments(ids: pd.Series, path: File) -> None:
    """Refuse ids such as ``(0``, which are what is left of a tuple or a list that was split."""
    cut = ids.iloc[:200].str.fullmatch(r"[(\[{][^)\]}]*")
    if len(cut) and cut.mean() >= 0.25:
        raise ValueError(
            f"{path}: {ids.iloc[cut.argmax()][:40]!r} is part of a name that holds the separator. "
            f"Give --separator, or put the names in quotes. {_REMEDY}."
        )
