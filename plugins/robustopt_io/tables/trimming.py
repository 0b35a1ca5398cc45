"""Finds the table among a file's rows: below any titles, and without empty rows and columns."""

import logging
import re
from collections import Counter

import numpy as np
import pandas as pd

from robustopt_io.content import File
from robustopt_io.layout import stated
from robustopt_io.tables.delimited import SAMPLE
from robustopt_io.tables.names import is_heading

log = logging.getLogger(__name__)


def trimmed(frame: pd.DataFrame, path: File, quoted: bool = False) -> pd.DataFrame:
    """Return the table's cells as one block, by line, with columns numbered from 0.

    Args:
        frame: Cells of text, indexed by line.
        path: The file.
        quoted: Its first cell is in quotes.
    """
    cells = frame.to_numpy(object)
    filled = cells != ""
    rows, columns = filled.any(axis=1), filled.any(axis=0)
    if not rows.any():
        raise ValueError(f"{path} is empty.")
    cells, filled, lines = cells[rows][:, columns], filled[rows][:, columns], frame.index[rows]
    widths = filled.shape[1] - filled[:, ::-1].argmax(axis=1)
    if _lacks_a_corner(cells, widths, quoted):
        cells[0], widths[0] = np.roll(cells[0], 1), widths[0] + 1
    start = _start(cells, widths) if isinstance(stated(path).header, bool | None) else 0
    width = widths[start]
    ragged = widths > width
    if start:
        # A short or long first row of data is no title.
        ids = set(cells[start:, : min(width, 2)].ravel()) - {""}
        headed = any(map(is_heading, cells[start, :2]))
        for row in range(start):
            first, shared = cells[row, 0], [cell for cell in cells[row] if cell in ids]
            named = not headed and not all(cell.isdigit() or len(cell) < 3 for cell in shared)
            ragged[row] = first in ids or first.isdigit() or named or 2 * len(shared) > widths[row]
    kept = np.arange(len(cells)) >= start
    for row in np.flatnonzero(ragged | (kept & (widths != width))).tolist():
        if cells[row, 0].startswith(("#", "%")):
            kept[row] = False
        elif ragged[row] and widths[row] == width:
            raise ValueError(f"{path}, line {lines[start]}: a header stands below data. Move it.")
        elif ragged[row]:
            raise ValueError(
                f"{path}, line {lines[row]}: it has {widths[row]} cell(s) where the table has "
                f"{width}. Mend it, start it with '# ', or give --separator; for an adjacency "
                "list, give --edge-format adjlist."
            )
    if start:
        log.warning("%s: skipped %d line(s) above the table.", path, start)
    return pd.DataFrame(cells[kept, :width], lines[kept], dtype=object)


def is_counter(cells: np.ndarray | pd.Series) -> bool:
    """Do the cells count the rows, from 0 or from 1?"""
    top = [str(cell).strip() for cell in np.asarray(cells)[:SAMPLE]]
    return any(top == [str(n + first) for n in range(len(top))] for first in (0, 1))


def _lacks_a_corner(cells: np.ndarray, widths: np.ndarray, quoted: bool) -> bool:
    """R's ``write.table`` and pandas' ``to_string`` put no cell above the row names."""
    if len(cells) < 2 or widths[0] + 1 != widths[1:SAMPLE].max():
        return False
    names = [is_heading(cell) for cell in cells[0, : widths[0]]]
    if any(map(is_heading, cells[1, :2])):
        return False
    if widths[0] == 1:
        return quoted and cells[0, 0] == "x"
    counts = is_counter(cells[1:, 0]) and any(names)
    unique = len(set(cells[1:, 0])) == len(cells) - 1
    return unique and (quoted or counts or (all(names) and len(cells) > 3))


def _start(cells: np.ndarray, widths: np.ndarray) -> int:
    """Return the table's first row."""
    top = widths[:SAMPLE]
    if 2 * (top > 1).sum() <= len(top) - 1 and top[-1] == 1 and top[top.argmin() :].max() == 1:
        usual = 1
    else:
        usual = Counter(top[top > 1][::-1].tolist() or [1]).most_common(1)[0][0]
    start = int((widths == usual).argmax())
    # A title may have as many words as the table has columns.
    for row in range(start + 1, min(start + 4, len(cells))):
        names = cells[row, : min(usual, 2)]
        numbered = re.sub(r"\d", "", names[0]) == re.sub(r"\d", "", cells[row - 1, 0])
        if all(map(is_heading, names)) and not numbered and np.isin(cells[:, 0], names).sum() == 1:
            start = row
    # A header may name columns that most rows leave empty.
    headed = any(map(is_heading, cells[start, :2]))
    for row in reversed(np.flatnonzero(widths[:start] > usual).tolist()):
        keyed = not headed and (not cells[row, 0] or is_heading(cells[row, 0]))
        if widths[row] >= widths[start] and (keyed or (widths[row + 1 :] == widths[row]).any()):
            start = row
    return start
