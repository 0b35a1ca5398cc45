"""Reads the nodes that a search starts from."""

import pandas as pd

from robustopt_io.content import File, suffix
from robustopt_io.layout import stated
from robustopt_io.spelling import among, as_text, spelled
from robustopt_io.tables import names
from robustopt_io.tables.delimited import read_lines
from robustopt_io.tables.headers import headed
from robustopt_io.tables.keys import key_column, nodes
from robustopt_io.tables.table import PACKED, Table, read_table


def read_examples(path: File, column: str | None, known: pd.Index) -> pd.Index:
    """Return the ids in a list of one a line, or in a table's column of nodes."""
    table = _as_list(path, known) or read_table(path)
    table = headed(table, 1, known, None if column is None else [column])
    for label in table.matching(names.LABEL) if column is None else ():
        if table.text(label).nunique() > 1:
            raise ValueError(
                f"{path} has several labels, and a search takes examples of one thing. Keep "
                "those, or give --example-column to take every row."
            )
    if column is None and table.names is None and table.cells.shape[1] > 1 == len(table.cells):
        row = spelled(table.cells.iloc[0], known)
        if among(row, known).all():
            raise table.error(
                table.cells.index[0],
                "it has several nodes. Put one a line, or give --example-column",
            )
    key = key_column(table, known, "--example-column") if column is None else table.column(column)
    return pd.Index(nodes(table, key, known).array).astype(str)


def _as_list(path: File, known: pd.Index) -> Table | None:
    """Ids such as ``New York`` stand alone on their lines, where a table would split them."""
    layout = stated(path)
    if suffix(path) in PACKED or layout.separator is not None:
        return None
    lines = as_text(read_lines(path).split("\n"))
    lines = lines.set_axis(lines.index + 1).loc[int(layout.header or 1) :][lambda line: line != ""]
    found = among(spelled(lines, known), known)
    if not found.any() or lines[~found].str.startswith('"').any():
        return None
    # Titles stand above the heading. Without one, they are told by their several words.
    above = lines.iloc[: found.argmax()]
    headings = [line for line, text in above.items() if names.is_heading(text)]
    if layout.header is None and headings:
        lines = lines.loc[headings[-1] :]
    elif layout.header is None and not lines[found].str.contains(r"[\s,;|]").any():
        lines = lines.drop(above.index[above.str.contains(r"[\s,;|:]").to_numpy(bool)])
    return Table(path, lines.to_frame(0))
