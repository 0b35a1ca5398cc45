"""Reads the nodes that a search starts from."""

import pandas as pd

from robustopt_graph.files.tables import File, Table, read_lines, read_table, suffix


def read_examples(path: File, column: str | None, known: pd.Index) -> pd.Index:
    """Return the ids in a list of one a line, or in a table's column of nodes."""
    table = _as_list(path, known) or read_table(path)
    table = table.headed(1, known, named=column is not None and not column.isdigit())
    for label in table.matching("labels?|class") if column is None else ():
        if table.text(label).nunique() > 1:
            raise ValueError(
                f"{path} has several labels, and a search takes examples of one thing. Keep "
                "those, or give --example-column to take every row."
            )
    key = table.key if column is None else table.column(column)
    return pd.Index(table.nodes(key, known).array).astype(str)


def _as_list(path: File, known: pd.Index) -> Table | None:
    """Ids such as ``New York`` stand alone on their lines, where a table would split them."""
    if suffix(path) in (".parquet", ".pq", ".xlsx"):
        return None
    lines = pd.Series(read_lines(path).split("\n"), dtype=str).str.strip()
    lines = lines.set_axis(lines.index + 1)[lambda line: line != ""]
    spaced = lines[lines.str.contains(r"[\s,;|]")]
    return Table(path, lines.to_frame(0)) if spaced.isin(known).any() else None
