"""The file of a saved refiner."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import robustopt_io
from robustopt_io import Vectors
from robustopt_tail.features import FeatureMap
from robustopt_tail.promises import Promises
from robustopt_tail.ranking.ascent import Ranking
from robustopt_tail.repair import Fitted
from robustopt_tail.smoothing.placement import Smoothing

_KIND, _VERSION = "tail refiner", 2


def write_refiner(path: Path | str, vectors: Vectors, nodes: pd.Index, fitted: Fitted) -> None:
    """Write the refined vectors, and what embeds a newcomer."""
    arrays = {"vectors": vectors.matrix, "centre": fitted.centre, "radius": np.array(fitted.radius)}
    for prefix, part in ("model", fitted.model), ("features", fitted.features):
        values = {} if part is None else vars(part)
        arrays |= {f"{prefix}.{k}": np.asarray(v) for k, v in values.items() if v is not None}
    text = {"ids": vectors.ids, "names": vectors.names, "nodes": nodes}
    listed = {key: None if value is None else list(value) for key, value in text.items()}
    settled = {"promises": asdict(fitted.promises), "decision": fitted.decision}
    robustopt_io.save_arrays(path, _KIND, _VERSION, arrays, listed | settled)


def read_refiner(path: Path | str) -> tuple[Vectors, pd.Index, Fitted]:
    """Return what `write_refiner` was given, from a file of any format so far."""
    arrays, metadata = robustopt_io.load_arrays(path, _KIND, _VERSION)
    ids, names, nodes = (
        None if metadata[key] is None else pd.Index(metadata[key])
        for key in ("ids", "names", "nodes")
    )
    vectors = Vectors(ids, arrays["vectors"], names)
    if "decision" not in metadata:
        return vectors, nodes, _from_format_1(arrays)

    def part(prefix: str) -> dict[str, Any]:
        found = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
        return {name: value if value.ndim else value.item() for name, value in found.items()}

    decision, features = metadata["decision"], part("features.")
    fitted = Fitted(
        (Ranking if decision["objective"] == "links" else Smoothing)(**part("model.")),
        FeatureMap(**features) if features else None,
        arrays["centre"],
        arrays["radius"].item(),
        Promises(**metadata["promises"]),
        decision,
    )
    return vectors, nodes, fitted


def _from_format_1(old: dict[str, np.ndarray]) -> Fitted:
    """Format 1 weighed a neighbour's base and smoothed vectors by attention, and had no features.

    Each node's weights are fixed here at what they were beside two neighbours that agree with it.
    """
    model: Smoothing | Ranking
    if "unit" in old:
        sides = np.zeros(len(old["unit"]), int)
        model = Ranking(old["unit"], old["ends"], sides, old["length"].item(), temperature=0.25)
    else:
        traits, views = old["traits"][:-1], old["views"][:-1]
        scores = np.c_[traits, np.tile([0.5, np.log(3)], (len(traits), 1))]
        for layer, activation in ("correction.0", np.tanh), ("head", np.exp):
            weight, bias = (old[f"learner.module.{layer}.{name}"] for name in ("weight", "bias"))
            scores = activation(scores @ weight.T + bias)
        mixed = (scores[..., None] * views).sum(1).astype(np.float32) @ old["sharpen"]
        hubs = np.exp(-0.25 * traits[:, 1])
        model = Smoothing(mixed, hubs, np.zeros_like(mixed), reach=1.0, slope=1.0, move=1.0)
    decision = {"objective": "links" if "unit" in old else "classification"}
    return Fitted(model, None, old["centre"], old["radius"].item(), Promises(), decision)
