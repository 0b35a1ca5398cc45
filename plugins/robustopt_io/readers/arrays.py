"""Reads ``.npy``, ``.npz`` and ``.mat`` files, never through pickle."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.io.matlab import loadmat

from robustopt_io.content import File, read_bytes, suffix, unpacking
from robustopt_io.spelling import spelled_index

SUFFIXES = (".npy", ".npz", ".mat")

EDGES = ("adj", "adjacency", "network", "a", "edge_index", "edges")
WEIGHTS = ("edge_weight", "edge_weights", "weight", "weights")
FEATURES = ("attr", "attributes", "features", "node_features", "x", "embeddings", "vectors")
LABELS = ("labels", "label", "node_labels", "y", "group")
IDS = ("ids", "nodes", "node_ids")


class Arrays:
    """The arrays of a file, by their names in lower case. Sparse parts are put together."""

    def __init__(self, path: File) -> None:
        self.path = path
        self._source = source = io.BytesIO(read_bytes(path))
        with self._unpacking():
            found = loadmat(source) if suffix(path) == ".mat" else np.load(source)
        self._found = {"": found} if isinstance(found, np.ndarray) else found
        self._keys = {key.lower(): key for key in self._found if not key.startswith("__")}

    def get(self, names: Sequence[str]) -> Any:
        """Return the first of the named arrays that the file holds, or None."""
        for name in names:
            if name in self._keys:
                with self._unpacking():
                    return _plain(self._read(name))
            for prefix in (f"{name}_", f"{name}_matrix.") if name else ("",):
                if {f"{prefix}indptr", f"{prefix}row", f"{prefix}offsets"} & self._keys.keys():
                    with self._unpacking():
                        return self._sparse(prefix)
        return None

    def require(self, names: Sequence[str], what: str) -> Any:
        """Return one of the named arrays, or the only one that the file holds."""
        others = [key for key in self._keys if key not in IDS]
        found = self.get([*names, "", *(others if len(others) == 1 else ())])
        if found is None:
            raise ValueError(
                f"{self.path} holds {list(self._keys)}. Name the {what} one of {list(names)}."
            )
        return found

    def ids(self) -> pd.Index | None:
        """Return the nodes' ids as text, if the file has them."""
        if (found := self.get(IDS)) is None:
            return None
        ids = spelled_index(found.ravel())
        if ids.has_duplicates:
            raise ValueError(f"{self.path} has the id {ids[ids.duplicated()][0]!r} twice.")
        return ids

    def _sparse(self, prefix: str) -> sp.csr_array:
        if "format" in self._keys and not prefix:
            return sp.csr_array(_plain(sp.load_npz(io.BytesIO(self._source.getvalue()))))
        if "row" in self._keys:
            values, *places, shape = map(self._read, ("data", "row", "col", "shape"))
            return sp.csr_array((values, places), shape=tuple(shape))
        *parts, shape = (self._read(prefix + key) for key in ("data", "indices", "indptr", "shape"))
        matrix = sp.csr_array(tuple(parts), shape=tuple(shape))
        matrix.check_format()
        return matrix

    def _read(self, name: str) -> Any:
        return self._found[self._keys[name]]

    @contextmanager
    def _unpacking(self) -> Iterator[None]:
        with unpacking(self.path, "plain arrays"):
            try:
                yield
            except ValueError as error:
                if "pickle" not in str(error):
                    raise
                # NumPy's own message advises to allow them.
                raise ValueError("pickled objects are never loaded") from None


def _plain(array: Any) -> Any:
    """Return bytes as text, and MATLAB's cell arrays as their content."""
    if sp.issparse(array):
        array = array.tocsc() if array.format in ("coo", "dia") else array
        array.check_format()
    elif array.dtype.kind == "O":
        cells = [cell.item() if cell.size else "" for cell in array.ravel()]
        return np.array(cells).reshape(array.shape)
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
