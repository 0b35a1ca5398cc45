"""Turns a table's raw columns into numbers, with scikit-learn's transformers. It reads no label."""

import logging
import re
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

log = logging.getLogger(__name__)

_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]{2,}")
"""Japanese and Chinese put no spaces between words."""
_MOST_WORDS = 20_000
_MOST_CATEGORIES = 5_000


def encode(frame: pd.DataFrame, source: Any) -> tuple[np.ndarray | sp.csr_array, pd.Index]:
    """Return a row of numbers for each row of a table, and the names of its columns.

    Numbers, flags and dates come first. Categories and text follow, and make the matrix sparse.

    Args:
        frame: Typed columns, in which a missing cell is NaN.
        source: What to call the table in messages.
    """
    frame = frame.infer_objects().rename(columns=str)
    filled = frame.notna().any().to_numpy()
    numeric = np.array([dtype.kind in "biufMm" for dtype in frame.dtypes], bool)
    unused = frame.columns[~filled].tolist()
    blocks: list[tuple[Any, list[str]]] = []
    for name, column in frame.loc[:, filled & ~numeric].items():
        matrix, parts = _indicators(column)
        blocks += [(matrix, [f"{name}={part}" for part in parts])] if parts else []
        unused += [] if parts else [name]
    if (filled & numeric).any():
        blocks.insert(0, _measures(frame.loc[:, filled & numeric], source, scaled=bool(blocks)))
    if not blocks:
        raise ValueError(f"{source} has no column that can serve as a feature. Leave it out.")
    if unused:
        log.warning("%s: left out %s, in which no value occurs twice.", source, unused)
    return side_by_side([m for m, _ in blocks]), pd.Index([n for _, ns in blocks for n in ns])


def side_by_side(blocks: list[Any]) -> np.ndarray | sp.csr_array:
    """Join matrices by their rows. The result is sparse if any of them is."""
    if len(blocks) == 1 and isinstance(blocks[0], np.ndarray):
        return blocks[0]
    if any(map(sp.issparse, blocks)):
        return sp.csr_array(sp.hstack([sp.csr_array(block) for block in blocks], format="csr"))
    return np.hstack(blocks)


def _measures(frame: pd.DataFrame, source: Any, scaled: bool) -> tuple[np.ndarray, list[str]]:
    """Fill gaps with the median and flag them, and take the logarithm of skewed amounts."""
    names = frame.columns.tolist()
    x = np.stack([_floats(column) for _, column in frame.items()], axis=1)
    if np.isinf(x).any():
        row, column = np.argwhere(np.isinf(x))[0]
        raise ValueError(f"{source}: {names[column]!r} is infinite for node {frame.index[row]}.")
    skewed = (np.nanmin(x, 0) >= 0) & (np.nanmax(x, 0) > 20 * np.nanmedian(x, 0).clip(1))
    skewed[skewed] = pd.DataFrame(x[:, skewed]).skew().to_numpy() > 2
    x[:, skewed] = np.log1p(x[:, skewed])
    names = [f"log {name}" if taken else name for name, taken in zip(names, skewed, strict=True)]
    if (gaps := np.isnan(x)).any():
        from sklearn.impute import SimpleImputer

        log.warning("%s: %d missing number(s) get their column's median.", source, gaps.sum())
        x = SimpleImputer(strategy="median", add_indicator=True).fit_transform(x)
        names += [f"{names[column]} is missing" for column in np.flatnonzero(gaps.any(0))]
    # Beside indicators, a measurement must not count for more or less by its unit.
    if scaled and (graded := ~np.isin(x, (0, 1)).all(0)).any():
        from sklearn.preprocessing import StandardScaler

        x[:, graded] = StandardScaler().fit_transform(x[:, graded])
    return x, names


def _floats(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "Mm":
        column = (column - column.min()) / pd.Timedelta(days=1)
    return column.to_numpy(np.float64, na_value=np.nan)


def _indicators(column: pd.Series) -> tuple[Any, list[str]]:
    """Return which category, or which words, each row has, among those that occur twice."""
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.preprocessing import OneHotEncoder

    cells = column.astype(object).map(str, na_action="ignore").fillna("").astype(str)
    cells = cells.str.strip().str.casefold()
    text = cells.astype(object).map(lambda cell: _UNSPACED.sub(_pairs, cell)).astype(str)
    if not isinstance(column.dtype, pd.CategoricalDtype) and _is_text(text[text != ""]):
        words = CountVectorizer(binary=True, token_pattern=r"\w+", dtype=np.float32)
        matrix = words.fit_transform(text)
        kept = _commonest(np.bincount(matrix.indices), _MOST_WORDS)
        return matrix[:, kept], words.get_feature_names_out()[kept].tolist()
    categories = OneHotEncoder(dtype=np.float32)
    matrix = categories.fit_transform(cells.to_numpy(object)[:, None])
    kept = _commonest(np.bincount(matrix.indices), _MOST_CATEGORIES)
    names = categories.categories_[0][kept].tolist()
    return matrix[:, kept], names if any(names) else []


def _pairs(run: re.Match[str]) -> str:
    """Overlapping pairs of characters stand in for words."""
    return f" {' '.join(map(''.join, pairwise(run[0])))} "


def _is_text(cells: pd.Series) -> bool:
    """Text has several words and seldom repeats. Lists such as ``a|b`` count as text."""
    if not len(cells):
        return False
    words = cells.astype(object).str.count(r"\w+").mean()
    varied = cells.nunique() > max(len(cells) / 5, 20) or cells.is_unique
    listed = cells.str.contains("|", regex=False).any()
    return bool(words >= 5 or (words > 1 and listed) or (words >= 1.5 and varied))


def _commonest(counts: np.ndarray, most: int) -> np.ndarray:
    order = np.argsort(-counts, kind="stable")[:most]
    return np.sort(order[counts[order] > 1])
