"""Writes a table so that its text stays text."""

import csv

import pandas as pd

import robustopt as ro
from robustopt_graph.files.tables import FORMULA, File, suffix

_SHEET_ROWS = 2**20 - 1


def write_table(frame: pd.DataFrame, path: File) -> None:
    """Write CSV, TSV, Parquet or a workbook, by the suffix. An old file is replaced at once.

    In delimited text, cells of text are quoted, and one that a spreadsheet would evaluate gets an
    apostrophe before it. The readers here take that off again.
    """
    with ro.atomic_write(path) as draft:
        if suffix(path) in (".parquet", ".pq"):
            frame.rename(columns=str).to_parquet(draft, index=False)
        elif suffix(path) == ".xlsx":
            _write_workbook(frame, draft)
        else:
            texts = [name for name in frame if frame[name].dtype.kind not in "biuf"]
            safe = frame.copy()
            for name in texts:
                safe[name] = _inert(frame[name].astype("string"))
            separator = "\t" if suffix(path) == ".tsv" else ","
            safe.to_csv(draft, sep=separator, index=False, quoting=csv.QUOTE_NONNUMERIC)


def _inert(text: pd.Series) -> pd.Series:
    risky = text.str.match(f"'*{FORMULA}") & ~text.str.fullmatch(r"-\d+(\.\d+)?")
    return text.mask(risky.fillna(False), "'" + text)


def _write_workbook(frame: pd.DataFrame, path: File) -> None:
    if len(frame) > _SHEET_ROWS:
        raise ValueError(f"A workbook holds {_SHEET_ROWS} rows, not {len(frame)}. Write CSV.")
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        frame.to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                if isinstance(cell.value, str):
                    cell.data_type, cell.number_format = "s", "@"
