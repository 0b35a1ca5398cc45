"""Gives a table's columns their types: numbers, flags, dates, categories or text."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from robustopt_io.spelling import among, as_text
from robustopt_io.tables.table import Table

_PASS = 10**6
"""The cells that are parsed at once."""
_PLAIN = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_TOP = 20
_ITEM = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_VECTOR = re.compile(
    rf"(?![-+]?\d{{1,3}}([,. ]\d{{3}})*[.,]\d+$)[\[(]?\s*{_ITEM}([\s,;]+{_ITEM})+\s*[\])]?"
)
"""Several numbers, but not one with its thousands marked."""
_REAL = re.compile(r"\d\.|\.\d")
"""Lists of whole numbers may be ids, which count as words."""
_SPACE = "[ \xa0\u202f]"
_NUMBER_LIKE = rf"[-+(]?[$€£¥]? ?-?[.,]?\d([\d.,']|{_SPACE})*(e[-+]?\d+)?[%$€£¥)-]?|[-+]?inf"
_GAPS = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?", "-", "."]
_FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLEAR_DATE = (
    rf"(\d{{4}}[-/]\d\d?[-/]\d\d?|(\d\d?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -]\d{{4}})([ t]\d\d?:.*)?"
)
_OTHER_DATE = r"\d{1,4}[/.-]\d\d?[/.-]\d{1,4}( \d\d?:.*)?"


def typed(table: Table, columns: Sequence[int], categories: Collection[int]) -> pd.DataFrame:
    """Return the columns as numbers, dates, categories or text. A missing cell is NaN."""
    found, comma = {}, has_decimal_comma(table, columns)
    plain = plain_numbers(table, [] if comma else [c for c in columns if c not in categories])
    for column in columns:
        if column in plain:
            continue
        if column in categories:
            found[column] = table.text(column).astype("category")
        elif table.cells[column].dtype.kind in "biufMm":
            found[column] = table.cells[column]
        else:
            found[column] = _parsed(table, column, comma)
    return pd.concat([plain, pd.DataFrame(found, table.cells.index)], axis=1)[list(columns)]


def unpacked(table: Table, columns: list[int]) -> tuple[Table, list[int]]:
    """Give each number of a vector in one cell, such as ``[0.1, 0.2]``, a column of its own."""
    kept, top = [], table.cells.iloc[:_TOP, columns].to_numpy(object).T
    for column, cells in zip(columns, top, strict=True):
        given = [cell for cell in cells if isinstance(cell, str) and cell]
        if not (given and all(map(_VECTOR.fullmatch, given)) and _REAL.search(" ".join(given))):
            kept.append(column)
            continue
        text = table.text(column).str.strip("[]() ")
        parts = text.str.split(r"[\s,;]+", expand=True, regex=True)
        if (short := parts.isna().any(axis=1) & (text != "")).any():
            problem = f"the vector in {table.title(column)!r} is shorter than others"
            raise table.error(short.idxmax(), problem)
        names = table.names and table.names + [f"{table.title(column)}[{n}]" for n in parts]
        kept += [table.cells.shape[1] + n for n in parts]
        joined = pd.concat([table.cells, parts.fillna("")], axis=1, ignore_index=True)
        table = replace(table, cells=joined, names=names)
    return table, kept


def plain_numbers(table: Table, columns: Sequence[int]) -> pd.DataFrame:
    """Return the columns of text that hold only plain numbers and gaps, many to a pass."""
    dtypes = table.cells.dtypes.tolist()
    texts = np.array([c for c in columns if dtypes[c].kind == "O"], int)
    parts, rows = [pd.DataFrame(index=table.cells.index)], len(table.cells)
    step = max(_PASS // max(rows, 1), 1)
    for start in range(0, len(texts), step):
        block = texts[start : start + step]
        cells = table.cells.iloc[:, block].to_numpy(object).ravel("F")
        text = as_text(pd.Series(cells, dtype=object)).str.lower()
        number = text.str.fullmatch(_PLAIN).to_numpy(bool)
        values = _floats(text.where(number, "nan"))
        fits = (np.abs(values) <= np.finfo(np.float32).max) | among(text, _GAPS)
        whole = fits.reshape(len(block), rows).all(axis=1)
        matrix = values.reshape(len(block), rows)[whole].T
        parts.append(pd.DataFrame(matrix, table.cells.index, block[whole]))
    return pd.concat(parts, axis=1)


def has_decimal_comma(table: Table, columns: Sequence[int]) -> bool:
    """Is a comma inside a number in the first rows?"""
    cells = table.cells.iloc[:200, list(columns)].to_numpy(object).ravel()
    top = pd.Series([cell for cell in cells if isinstance(cell, str) and "," in cell], dtype=str)
    return bool(top.str.fullmatch(r"\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*").any())


def numbers(
    table: Table, column: int, decimal_comma: bool, remedy: str, text: pd.Series | None = None
) -> np.ndarray:
    """Return a column as finite numbers.

    Args:
        table: The table.
        column: Its position.
        decimal_comma: Other cells of the table have one.
        remedy: What to advise if a cell is no number.
        text: The cells to read in place of the column's own.
    """
    cells = table.cells[column]
    if cells.dtype.kind in "biuf":
        values = cells.to_numpy(np.float64, na_value=np.nan)
    else:
        text = table.text(column).str.lower().replace(_FLAGS) if text is None else text
        text = text.str.replace("\N{MINUS SIGN}", "-")
        commas = text[text.str.contains(",", regex=False)]
        if len(commas) and commas.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all():
            problem = f"the comma in {commas.iloc[0]!r} may mark decimals or thousands"
            raise table.error(commas.index[0], f"{problem}. Write it with a point, or with neither")
        if decimal_comma and (grouped := text.str.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}")).any():
            problem = f"the point in {text[grouped].iloc[0]!r} may mark thousands, as other cells"
            raise table.error(grouped.idxmax(), f"{problem} have commas. Use one decimal mark")
        text = text.str.replace(",", ".", regex=False)
        values = _floats(text.where(text.str.fullmatch(_PLAIN), "nan"))
    if not (fits := np.abs(values) <= np.finfo(np.float32).max).all():
        cell, name = cells.iloc[fits.argmin()], table.names[column] if table.names else column + 1
        problem = (
            f"{str(cell)[:40]!r} is not a finite number" if cell != "" else "the value is missing"
        )
        raise table.error(cells.index[fits.argmin()], f"in column {name!r}, {problem}. {remedy}")
    return values


def _parsed(table: Table, column: int, decimal_comma: bool) -> pd.Series:
    text = table.text(column).str.lower().str.replace("\N{MINUS SIGN}", "-")
    gaps = text.isin(_GAPS)
    given = text[~gaps]
    if given.isin(list(_FLAGS)).any() and given.isin([*_FLAGS, "0", "1"]).all():
        return pd.Series(_floats(text.replace(_FLAGS).mask(gaps, "nan")), text.index)
    if not given.str.fullmatch(_PLAIN).all():
        if _mostly(given, _CLEAR_DATE) or _mostly(given, _OTHER_DATE):
            return _dates(table, column, given).reindex(text.index)
        if not _mostly(given, _NUMBER_LIKE):
            # Among words, `NA` and `none` are words.
            return text.mask(text == "")
        text = text.str.replace(rf"{_SPACE}?[$€£¥]{_SPACE}?|{_SPACE}?%$", "", regex=True)
    remedy = "Mend it, name the column in --categories, or list the others in --feature-columns"
    values = numbers(table, column, decimal_comma, remedy, text.mask(gaps, "0"))
    return pd.Series(values, text.index).mask(gaps)


def _dates(table: Table, column: int, text: pd.Series) -> pd.Series:
    clear = text.str.upper().where(text.str.fullmatch(_CLEAR_DATE))
    dates = pd.to_datetime(clear, format="mixed", errors="coerce", utc=True)
    if dates.isna().any():
        line = dates.isna().idxmax()
        problem = f"in {table.title(column)!r}, {text[line]!r} is not a date such as 2024-01-31"
        raise table.error(line, f"{problem}. Write it so, or list the others in --feature-columns")
    return dates


def _mostly(text: pd.Series, pattern: str) -> bool:
    return bool(text.str.fullmatch(pattern).mean() >= 0.5)


def _floats(text: pd.Series) -> np.ndarray:
    return text.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
