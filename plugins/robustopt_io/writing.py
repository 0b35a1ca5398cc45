"""Writes a table so that its text stays text."""

import csv
from pathlib import Path

import pandas as pd

import robustopt as ro
from robustopt_io.content import File, suffix
from robustopt_io.tables.table import FORMULA, PACKED

_SHEET_ROWS = 2**20 - 1
_SHEET_COLUMNS = 2**14
_CELL_LENGTH = 2**15 - 1
_NOT_IN_SHEETS = "[\x00-\x08\x0b-\x1f\ufffe\uffff]"


def check_table_suffix(path: File) -> None:
    """Refuse a name whose suffix is not that of a table that can be written."""
    if suffix(path) not in (".csv", ".tsv") and Path(path).suffix.lower() not in PACKED:
        raise ValueError(
            f"{path} names no format. End it in .csv or .tsv, which may be followed by .gz, .bz2 "
            "or .xz, or in .parquet or .xlsx."
        )


def write_table(frame: pd.DataFrame, path: File) -> None:
    """Write CSV, TSV, Parquet or a workbook, by the suffix. An old file is replaced at once.

    In delimited text, cells of text are quoted, and one that a spreadsheet would evaluate gets an
    apostrophe before it. The readers here take that off again.
    """
    check_table_suffix(path)
    if suffix(path) == ".xlsx":
        _check_sheet(frame, path)
    with ro.atomic_write(path) as draft:
        if suffix(path) in (".parquet", ".pq"):
            frame.rename(columns=str).to_parquet(draft, index=False)
        elif suffix(path) == ".xlsx":
            _write_workbook(frame, draft)
        else:
            safe = frame.set_axis(_inert(pd.Series(frame.columns, dtype="string")), axis=1)
            for place, dtype in enumerate(frame.dtypes):
                if dtype.kind not in "biuf":
                    safe.isetitem(place, _inert(frame.iloc[:, place].astype("string")))
            separator = "\t" if suffix(path) == ".tsv" else ","
            safe.to_csv(draft, sep=separator, index=False, quoting=csv.QUOTE_NONNUMERIC)


def _inert(text: pd.Series) -> pd.Series:
    risky = text.str.match(f"'*{FORMULA}") & ~text.str.fullmatch(r"-\d+(\.\d+)?")
    return text.mask(risky.fillna(False), "'" + text)


def _check_sheet(frame: pd.DataFrame, path: File) -> None:
    """Refuse what a workbook would drop or cut."""
    if len(frame) > _SHEET_ROWS or frame.shape[1] > _SHEET_COLUMNS:
        raise ValueError(
            f"{path}: a workbook holds {_SHEET_ROWS} rows and {_SHEET_COLUMNS} columns, not "
            f"{list(frame.shape)}. Write .csv or .parquet."
        )
    cells = frame.select_dtypes(exclude="number").to_numpy(object).ravel()
    text = pd.Series([*frame.columns, *cells], dtype="string").dropna()
    if (unfit := text.str.contains(_NOT_IN_SHEETS) | (text.str.len() > _CELL_LENGTH)).any():
        raise ValueError(
            f"{path}: a workbook cannot hold {text[unfit].iloc[0][:40]!r}, which has a control "
            f"character or more than {_CELL_LENGTH} characters. Write .csv or .parquet."
        )


def _write_workbook(frame: pd.DataFrame, path: File) -> None:
    with Path(path).open("wb") as file, pd.ExcelWriter(file, engine="openpyxl") as writer:
        frame.to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                if isinstance(cell.value, str):
                    cell.data_type, cell.number_format = "s", "@"
