"""Gives an id or a label one spelling, whichever file holds it."""

from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_WHOLE = r"-?((0|[1-9]\d{0,30})\.0+|\d(\.\d{1,30})?(e\+\d\d|E\+0\d))"
"""How pandas, NumPy, R and spreadsheets write a whole number that they hold as a float."""
_FULL_WIDTH = "[\uff10-\uff19]+"
_FRACTION = r"-?\d+\.\d*[1-9]\d*"


def as_text(values: Any, padding: str | None = None) -> pd.Series:
    """Return values as text with composed accents, stripped of white space or ``padding``."""
    column = values if isinstance(values, pd.Series) else pd.Series(values)
    if column.dtype.kind == "f" and ((known := column.dropna()) % 1 == 0).all():
        column = column.astype("Int64") if (known.abs() < 2**63).all() else column
    text = column.astype("string[pyarrow]").fillna("").str.strip(padding)
    if text.str.contains(r"[^\x00-\x7f]").any():
        return text.str.normalize("NFC").astype("string[pyarrow]")
    return text


def spelled(values: Any, known: Any = ()) -> pd.Series:
    """Return ids or labels as text, with ``2.0`` as ``2``.

    Beside ``2.1``, or where ``known`` has it, ``2.0`` is a name and stays.
    """
    text = as_text(values, " \t\r\n")
    if (wide := text.str.fullmatch(_FULL_WIDTH)).any():
        text = text.mask(wide, text[wide].str.normalize("NFKC").astype(text.dtype))
    whole = text.str.fullmatch(_WHOLE).to_numpy(bool)
    if not whole.any() or text.str.fullmatch(_FRACTION).any():
        return text
    whole = whole & ~among(text, known)
    numbers = {cell: Decimal(cell) for cell in text[whole].unique()}
    plain = {cell: str(int(n)) if n == int(n) else cell for cell, n in numbers.items()}
    return text.mask(whole, text[whole].map(plain).astype(text.dtype))


def spelled_index(values: Any) -> pd.Index:
    """Return `spelled` ids as an index."""
    return pd.Index(spelled(values).array).astype(str)


def among(values: Any, known: Any) -> np.ndarray:
    """Return which values are known, as text. On Arrow text, pandas' ``isin`` loops in Python."""
    cells, ids = (pa.array(pd.array(x, dtype="string[pyarrow]")) for x in (values, known))
    return np.asarray(pc.is_in(cells, value_set=ids), bool)
