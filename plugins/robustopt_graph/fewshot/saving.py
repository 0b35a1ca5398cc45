"""The file of a fitted model."""

from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch

from robustopt_graph.fewshot.classifier import Classifier
from robustopt_graph.fewshot.pool import shipped
from robustopt_graph.fewshot.spaces import Spaces
from robustopt_graph.files.storage import load_arrays, save_arrays
from robustopt_graph.files.tables import File
from robustopt_graph.graph import Graph

_KIND, FORMAT = "few-shot model", 2
"""Format 2 adds edge weights, and the pool's prior and shift. Format 1 gets the shipped one."""
_SPARSE = "data", "indices", "indptr"


def save(path: File, classifier: Classifier) -> None:
    graph, views, prior = classifier.graph, classifier.views, classifier.prior
    arrays = {f"prior.{name}": value.cpu().numpy() for name, value in prior.items()}
    arrays |= {"views": views.cpu().numpy(), "y": graph.y}
    if graph.weights is not None:
        arrays["weights"] = graph.weights.data
    if classifier.shift is not None:
        arrays["shift"] = classifier.shift.numpy()
    shapes = {}
    for name, matrix in ("adjacency", graph.adjacency), ("features", graph.features):
        if isinstance(matrix, np.ndarray):
            arrays[name] = matrix
        elif matrix is not None:
            arrays |= {f"{name}.{part}": getattr(matrix, part) for part in _SPARSE}
            shapes[name] = matrix.shape
    names = {key: [_plain(name) for name in getattr(graph, key)] for key in ("ids", "classes")}
    save_arrays(path, _KIND, FORMAT, arrays, {**names, "sparse": shapes, "pool": classifier.pool})


def load(path: File, device: torch.device) -> Classifier:
    arrays, metadata = load_arrays(path, _KIND, FORMAT)
    for name, shape in metadata["sparse"].items():
        arrays[name] = sp.csr_array(tuple(arrays[f"{name}.{p}"] for p in _SPARSE), tuple(shape))
    ids, classes = (_index(metadata[key]) for key in ("ids", "classes"))
    links: Any = arrays["adjacency"]
    weights = arrays.get("weights")
    if weights is not None:
        weights = sp.csr_array((weights, links.indices, links.indptr), links.shape)
    graph = Graph(links, ids, arrays.get("features"), arrays["y"], classes, weights=weights)
    prior = {
        name.removeprefix("prior."): torch.from_numpy(value)
        for name, value in arrays.items()
        if name.startswith("prior.")
    }
    views, pool = torch.from_numpy(arrays["views"]).to(device), metadata.get("pool") or shipped()
    shift = torch.from_numpy(arrays["shift"]) if "shift" in arrays else None
    return Classifier(graph, views, prior, cache(partial(Spaces, graph)), pool, shift)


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
