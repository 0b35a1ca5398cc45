"""Refines the user's embeddings, at once or through a refiner that can be saved."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from robustopt_graph import Vectors, load_arrays, save_arrays
from robustopt_tail.alignment import Alignment
from robustopt_tail.default.fitted import Fitted, MetaPooling, Objective
from robustopt_tail.problem import MAX_DEGREE, Method

Embeddings = TypeVar("Embeddings", Tensor, np.ndarray, Vectors)

_KIND, _VERSION = "tail refiner", 1


def refine(
    graph: Any,
    embeddings: Embeddings,
    *,
    max_degree: int = MAX_DEGREE,
    objective: Objective = "classification",
    method: Method | None = None,
    seed: int = 0,
) -> Embeddings:
    """Return the embeddings with better vectors for the nodes that have few links.

    Every other vector comes back bit for bit, and the input is left alone.

    Args:
        graph: An ``edge_index``, or anything else that `robustopt_graph.as_graph` takes.
        embeddings: A tensor or an array with a row for each node, in the graph's order. Or
            `Vectors`, which are matched by their ids as text; a node that has no vector then gets
            one, after the others.
        max_degree: A tail has at most this many distinct other neighbours.
        objective: What the vectors are for: ``"classification"``, or ``"links"`` ranked by cosine.
        method: Another method than the default, such as `MetaTail2Vec`.
        seed: Decides everything random.
    """
    if method is None:
        method = MetaPooling(objective=objective)
    elif objective != "classification":
        raise ValueError("objective belongs to the default method; give it or a method, not both.")
    refined = apply(method, Alignment.of(graph, embeddings, max_degree), seed)
    if isinstance(embeddings, Tensor):
        return torch.from_numpy(refined.matrix).to(embeddings)
    return refined if isinstance(embeddings, Vectors) else refined.matrix


def apply(method: Method, aligned: Alignment, seed: int) -> Vectors:
    """Run a method, unless there is no tail to run it for."""
    problem = aligned.problem
    return aligned.merged(method(problem, seed)) if len(problem.tails) else aligned.vectors


@dataclass(frozen=True, eq=False, repr=False)
class Refiner:
    """The default method, fitted to one graph. `fit` makes one.

    Attributes:
        vectors: The refined embeddings, with their ids as text.
        nodes: The ids of the nodes that a newcomer may link to.
    """

    vectors: Vectors
    nodes: pd.Index
    _fitted: Fitted

    @classmethod
    def of(cls, aligned: Alignment, objective: Objective, seed: int) -> "Refiner":
        fitted, tails = MetaPooling(objective=objective).fit(aligned.problem, seed)
        return cls(aligned.merged(tails), aligned.nodes, fitted)

    def embed(self, links: Iterable[Any]) -> np.ndarray:
        """Return the vector of a new node, from the ids of its neighbours alone."""
        if isinstance(links, str):
            raise TypeError(f"Give a list of neighbours, such as [{links!r}].")
        names = [str(name) for name in (links.tolist() if hasattr(links, "tolist") else links)]
        if not names:
            raise ValueError("A newcomer needs at least one link.")
        row = self.nodes.get_indexer(names)
        if (row < 0).any():
            raise ValueError(
                f"{names[row.argmin()]!r} is not a node of the graph, whose ids look like "
                f"{self.nodes[:3].tolist()}."
            )
        return self._fitted.place(np.unique(row)).astype(self.vectors.matrix.dtype)

    def save(self, path: Path | str) -> None:
        """Write one safetensors file, which `load` reads without the graph."""
        ids, matrix, names = self.vectors
        text = {"ids": ids, "names": names, "nodes": self.nodes}
        listed = {key: None if value is None else list(value) for key, value in text.items()}
        save_arrays(path, _KIND, _VERSION, {**self._fitted.arrays(), "vectors": matrix}, listed)

    @classmethod
    def load(cls, path: Path | str) -> "Refiner":
        """Read a saved refiner. Reading runs no code."""
        arrays, listed = load_arrays(path, _KIND, _VERSION)
        text = {key: None if value is None else pd.Index(value) for key, value in listed.items()}
        vectors = Vectors(text["ids"], arrays.pop("vectors"), text["names"])
        return cls(vectors, text["nodes"], Fitted.from_arrays(arrays))


def fit(
    graph: Any,
    embeddings: Tensor | np.ndarray | Vectors,
    *,
    max_degree: int = MAX_DEGREE,
    objective: Objective = "classification",
    seed: int = 0,
) -> Refiner:
    """Refine as `refine` does, and keep what is needed to embed nodes that arrive later."""
    return Refiner.of(Alignment.of(graph, embeddings, max_degree), objective, seed)
