"""The file of a fitted model."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

from robustopt_graph.files.storage import load_arrays, save_arrays
from robustopt_graph.files.tables import File
from robustopt_graph.graph import Graph

_KIND, FORMAT = "few-shot model", 1
_SPARSE = "data", "indices", "indptr"


def save(path: File, graph: Graph, views: Tensor, prior: dict[str, Tensor]) -> None:
    arrays = {f"prior.{name}": value.cpu().numpy() for name, value in prior.items()}
    arrays |= {"views": views.cpu().numpy(), "y": graph.y}
    shapes = {}
    for name, matrix in ("adjacency", graph.adjacency), ("features", graph.features):
        if isinstance(matrix, np.ndarray):
            arrays[name] = matrix
        elif matrix is not None:
            arrays |= {f"{name}.{part}": getattr(matrix, part) for part in _SPARSE}
            shapes[name] = matrix.shape
    names = {key: [_plain(name) for name in getattr(graph, key)] for key in ("ids", "classes")}
    save_arrays(path, _KIND, FORMAT, arrays, {**names, "sparse": shapes})


def load(path: File) -> tuple[Graph, Tensor, dict[str, Tensor]]:
    arrays, metadata = load_arrays(path, _KIND, FORMAT)
    for name, shape in metadata["sparse"].items():
        arrays[name] = sp.csr_array(tuple(arrays[f"{name}.{p}"] for p in _SPARSE), tuple(shape))
    ids, classes = (_index(metadata[key]) for key in ("ids", "classes"))
    graph = Graph(arrays["adjacency"], ids, arrays.get("features"), arrays["y"], classes)
    prior = {
        name.removeprefix("prior."): torch.from_numpy(value)
        for name, value in arrays.items()
        if name.startswith("prior.")
    }
    return graph, torch.from_numpy(arrays["views"]), prior


def _plain(name: Any) -> Any:
    name = name.item() if isinstance(name, np.generic) else name
    if isinstance(name, tuple):
        return [_plain(part) for part in name]
    if type(name) not in (str, int, float, bool):
        raise ValueError(
            f"A saved model keeps ids and labels that are text, numbers or tuples, not {name!r}."
        )
    return name


def _index(names: list[Any]) -> pd.Index:
    return pd.Index([_tupled(n) for n in names], dtype=object, tupleize_cols=False).infer_objects()


def _tupled(name: Any) -> Any:
    return tuple(map(_tupled, name)) if isinstance(name, list) else name
