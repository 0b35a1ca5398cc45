"""The file of a fitted model."""

from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

from robustopt_graph.backbones.hop_mix import OF_ELEVEN, weights
from robustopt_graph.defence import Defence
from robustopt_graph.fewshot.classifier import Classifier
from robustopt_graph.fewshot.spaces import Spaces
from robustopt_io import File, Graph, load_arrays, save_arrays

_KIND, FORMAT = "few-shot model", 5
_SPARSE = "data", "indices", "indptr"
_LIKENESS = "module.body.likeness"


def save(path: File, classifier: Classifier) -> None:
    graph, views, prior = classifier.graph, classifier.views, classifier.prior
    arrays = {f"prior.{name}": value.cpu().numpy() for name, value in prior.items()}
    arrays |= {"views": views.cpu().numpy(), "y": graph.y}
    if graph.weights is not None:
        arrays["weights"] = graph.weights.data
    if graph.kinds is not None:
        arrays["kinds"] = graph.kinds
    if classifier.shift is not None:
        arrays["shift"] = classifier.shift.numpy()
    shapes = {}
    for name, matrix in (
        ("adjacency", graph.adjacency),
        ("features", graph.features),
        ("arcs", graph.arcs),
    ):
        if isinstance(matrix, np.ndarray):
            arrays[name] = matrix
        elif matrix is not None:
            arrays |= {f"{name}.{part}": getattr(matrix, part) for part in _SPARSE}
            shapes[name] = matrix.shape
    names = {key: [_plain(name) for name in getattr(graph, key)] for key in ("ids", "classes")}
    learned = {"pool": classifier.pool, "defence": classifier.defence.numbers()}
    save_arrays(path, _KIND, FORMAT, arrays, {**names, **learned, "sparse": shapes})


def load(path: File, device: torch.device) -> Classifier:
    arrays, metadata = load_arrays(path, _KIND, FORMAT)
    for name, shape in metadata["sparse"].items():
        arrays[name] = sp.csr_array(tuple(arrays[f"{name}.{p}"] for p in _SPARSE), tuple(shape))
    ids, classes = (_index(metadata[key]) for key in ("ids", "classes"))
    links: Any = arrays["adjacency"]
    strengths = arrays.get("weights")
    if strengths is not None:
        strengths = sp.csr_array((strengths, links.indices, links.indptr), links.shape)
    graph = Graph(
        links,
        ids,
        arrays.get("features"),
        arrays["y"],
        classes,
        None,
        strengths,
        arrays.get("arcs"),
        arrays.get("kinds"),
    )
    prior = {
        name.removeprefix("prior."): torch.from_numpy(value)
        for name, value in arrays.items()
        if name.startswith("prior.")
    }
    defence = Defence.of(metadata.get("defence"))
    views, spaces = torch.from_numpy(arrays["views"]), cache(partial(Spaces, graph, defence))
    if _LIKENESS in prior:
        views, prior = _from_eleven_views(views, prior)
        return Classifier(graph, views.to(device), prior, spaces)
    shift = torch.from_numpy(arrays["shift"]) if "shift" in arrays else None
    pool = metadata["pool"]
    if np.ndim(pool["mean"]) == 2:  # Formats 3 and 4 knew one kind of graph.
        pool = pool | {"mean": [pool["mean"]], "scales": [pool["scales"]]}
    return Classifier(graph, views.to(device), prior, spaces, pool, shift, defence)


def _from_eleven_views(views: Tensor, prior: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """Turn the views and the mixer of formats 1 and 2 into five that give the same embeddings.

    They were six hops, the node's features, its place, and a lookalikes' view for the hops' sum and
    for each of the last two. The hops pair up, and each lookalikes' view joins its own.
    """
    gain, tilt = (prior[f"module.body.{name}"] for name in ("gain", "tilt"))
    own, alike = views[:, :8] * weights(gain, tilt), views[:, 8:] * prior[_LIKENESS]
    hops = own[:, 0:6:2] + own[:, 1:6:2] + alike[:, :1] / 3
    gain, tilt = gain[OF_ELEVEN], tilt[OF_ELEVEN]
    prior = {name: value for name, value in prior.items() if name != _LIKENESS}
    prior |= {"module.body.gain": gain, "module.body.tilt": tilt}
    return torch.cat([hops, own[:, 6:] + alike[:, 1:]], 1) / weights(gain, tilt), prior


def _plain(name: Any) -> Any:
    name = name.item() if isinstance(name, np.generic) else name
    if isinstance(name, frozenset):
        return {"set": sorted(map(_plain, name), key=repr)}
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
    if isinstance(name, dict):
        return frozenset(map(_tupled, name["set"]))
    return tuple(map(_tupled, name)) if isinstance(name, list) else name
