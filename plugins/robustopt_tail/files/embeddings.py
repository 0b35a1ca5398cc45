"""Reads and writes embeddings in the format that a file's suffix names."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pandas as pd

import robustopt as ro
import robustopt_io
from robustopt_io import Vectors
from robustopt_tail.files import word2vec

log = logging.getLogger(__name__)

_WORD2VEC = (".txt", ".vec", ".emb", ".emd", ".embeddings", ".w2v", ".bin")
_DELIMITED = (".csv", ".tsv")
_PACKED = (".npy", ".npz", ".parquet", ".pq", ".xlsx")


def read_embeddings(
    path: robustopt_io.File | pd.DataFrame,
    *,
    columns: Sequence[str] | None = None,
    known: Sequence[Any] = (),
) -> Vectors:
    """Read word2vec text or binary (``.bin``), ``.npy``, ``.npz``, ``.mat`` or a table.

    Args:
        path: The file, which may be compressed, or a DataFrame that is indexed by node.
        columns: In a table, the column of ids, then any others to keep; by default, all.
        known: The graph's ids, which tell a table's header from its data.
    """
    if isinstance(path, pd.DataFrame):
        return robustopt_io.read_vectors(path, columns=columns, known=known)
    kind = robustopt_io.suffix(path)
    if kind == ".bin":
        return word2vec.from_binary(robustopt_io.read_bytes(path), path)
    # A stated header or separator says that rows without a count above them are a table.
    table = any(getattr(path, key, None) is not None for key in ("header", "separator"))
    if kind not in (*_PACKED, ".mat"):
        text = robustopt_io.read_unicode(path, errors="replace")
        bare = not (table or columns or kind in _DELIMITED) and word2vec.is_bare(text)
        if bare or word2vec.has_header(text):
            text = robustopt_io.read_unicode(path) if "\ufffd" in text else text
            return word2vec.from_text(text, path, bare)
    ids, matrix, names = robustopt_io.read_vectors(path, columns=columns, known=known)
    if not isinstance(matrix, np.ndarray):
        raise ValueError(f"{path} holds sparse features. Embeddings are dense rows of numbers.")
    return Vectors(ids, matrix if matrix.dtype.kind == "f" else matrix.astype(float), names)


def write_embeddings(vectors: Vectors, path: Path | str) -> None:
    """Write embeddings in the format of the suffix. An old file is replaced at once.

    ``.txt``, ``.vec``, ``.emb``, ``.emd``, ``.embeddings`` and ``.w2v`` are word2vec text, and
    ``.bin`` is word2vec binary. The others are ``.npy``, ``.npz``, ``.csv``, ``.tsv``, ``.parquet``
    and ``.xlsx``.
    """
    path, matrix = Path(path), np.asarray(vectors.matrix)
    ids = pd.Index(range(len(matrix)) if vectors.ids is None else vectors.ids).astype(str)
    kind = checked_kind(path, ids)
    if kind == ".xlsx" or (kind == ".bin" and (matrix != matrix.astype(np.float32)).any()):
        log.warning("%s: this format rounds the values. Use .npz to keep every digit.", path)
    if kind not in (*_WORD2VEC, ".npy", ".npz"):
        frame = pd.DataFrame(
            matrix.astype(np.promote_types(matrix.dtype, "f4")), None, vectors.names
        )
        frame.insert(0, "node", ids, allow_duplicates=True)
        robustopt_io.write_table(frame, path)
        return
    with (
        ro.atomic_write(path) as draft,
        fsspec.filesystem("file").open(str(draft), "wb", compression="infer") as file,
    ):
        if kind == ".npy":
            np.save(file, matrix)
        elif kind == ".npz":
            np.savez(file, ids=ids.to_numpy(str), vectors=matrix)
        else:
            file.write(word2vec.encode(ids, matrix, binary=kind == ".bin"))


def checked_kind(path: Path, ids: pd.Index) -> str:
    """Return the suffix, if it names a format that can be written with these ids."""
    kind = robustopt_io.suffix(path)
    if kind not in (*_WORD2VEC, *_DELIMITED) and path.suffix.lower() not in _PACKED:
        raise ValueError(
            f"{path} names no format. End it in one of {', '.join(_WORD2VEC + _DELIMITED)}, which "
            f"may be followed by .gz, or in one of {', '.join(_PACKED)}."
        )
    if kind in _WORD2VEC and (spaced := ids.str.contains(r"^$|[ \t\n\r\f\v]")).any():
        raise ValueError(
            f"{path}: word2vec cannot hold the id {ids[spaced][0]!r}, as white space ends an id. "
            "Write .npz or .csv."
        )
    counted = (pd.RangeIndex(first, first + len(ids)).astype(str) for first in (0, 1))
    if kind == ".npy" and not any((ids == numbers).all() for numbers in counted):
        raise ValueError(
            f"{path}: .npy holds no ids, and these do not count the rows from 0 or 1 in order. "
            "Write .npz, which keeps them."
        )
    lengths = ids.str.len().to_numpy()
    if kind == ".npz" and len(ids) * lengths.max(initial=0) > 20 * lengths.sum() + 1e7:
        raise ValueError(
            f"{path}: .npz pads every id to the longest, which has {lengths.max()} characters. "
            "Write .parquet or .csv."
        )
    return kind
