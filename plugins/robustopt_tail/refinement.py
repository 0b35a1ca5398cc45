"""Refines the user's embeddings, at once or through a refiner that can be saved."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

from robustopt_io import Vectors
from robustopt_tail.alignment import Alignment
from robustopt_tail.files.refiners import read_refiner, write_refiner
from robustopt_tail.problem import MAX_DEGREE, Method, Similarity
from robustopt_tail.promises import Promises
from robustopt_tail.repair import Fitted, Objective, Repair

log = logging.getLogger(__name__)

Embeddings = TypeVar("Embeddings", Tensor, np.ndarray, Vectors)


def refine(
    graph: Any,
    embeddings: Embeddings,
    *,
    features: Any = None,
    max_degree: int = MAX_DEGREE,
    objective: Objective = "classification",
    similarity: Similarity = "cosine",
    method: Method | None = None,
    seed: int = 0,
) -> Embeddings:
    """Return the embeddings with better vectors for the nodes that have few links.

    Every other vector comes back bit for bit, and the input is left alone. Tails keep a
    length, a sum or a sign that all vectors share. A log line says what was decided.

    Args:
        graph: An ``edge_index``, or anything else that `robustopt_io.as_graph` takes.
        embeddings: A tensor or an array with a row for each node, in the graph's order. Or
            `Vectors`, which are matched by their ids as text; a node that has no vector then gets
            one, after the others.
        features: A row for each node, or a DataFrame of raw columns that is indexed by node.
        max_degree: A tail has at most this many distinct other neighbours.
        objective: What the vectors are for: ``"classification"``, or ``"links"``.
        similarity: How links will be ranked, by ``"cosine"`` or by ``"dot"`` product.
        method: Another method than the default, such as `MetaTail2Vec`.
        seed: Decides everything random.

    Examples:
        >>> graph = networkx.les_miserables_graph()
        >>> vectors = torch.tensor(networkx.to_numpy_array(graph))
        >>> robustopt_tail.refine(graph, vectors).shape
        torch.Size([77, 77])
    """
    if method is None:
        method = Repair(objective=objective, similarity=similarity)
    elif (objective, similarity) != ("classification", "cosine"):
        raise ValueError(
            "objective and similarity are the default method's; give those or a method, not both."
        )
    aligned = Alignment.of(graph, embeddings, max_degree, features)
    if isinstance(method, Repair):
        refined = Refiner.of(aligned, method, seed).vectors
    else:
        refined = apply(method, aligned, seed)
    if isinstance(embeddings, Tensor):
        return torch.from_numpy(refined.matrix).to(embeddings)
    return refined if isinstance(embeddings, Vectors) else refined.matrix


def apply(method: Method, aligned: Alignment, seed: int) -> Vectors:
    """Run a method, unless there is no tail to run it for."""
    problem = aligned.problem
    if not len(problem.tails):
        return aligned.vectors
    promises = Promises.of(problem.x[problem.known])
    return aligned.merged(
        promises.kept(np.asarray(method(problem, seed)), problem.x[problem.tails])
    )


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
    def of(cls, aligned: Alignment, method: Repair, seed: int) -> "Refiner":
        problem = aligned.problem
        fitted, tails = method.fit(problem, seed)
        if len(tails):
            log.warning("%s", fitted.describe())
        vectors = aligned.merged(tails)
        if problem.features is not None:
            lone = np.flatnonzero(problem.guessed & (problem.degree == 0))
            vectors.matrix[aligned.rows[lone]] = fitted.from_features(problem.features[lone])
        return cls(vectors, aligned.nodes, fitted)

    @property
    def decision(self) -> dict[str, Any]:
        """How far the tails moved, and on what evidence."""
        return dict(self._fitted.decision)

    def embed(self, links: Iterable[Any] = (), *, features: Any = None) -> np.ndarray:
        """Return the vector of a new node, from its links, its features or both.

        Args:
            links: The ids of its neighbours.
            features: One row of numbers, with the columns of the matrix that was fitted.
        """
        if isinstance(links, str):
            raise TypeError(f"Give a list of neighbours, such as [{links!r}].")
        names = [str(name) for name in (links.tolist() if hasattr(links, "tolist") else links)]
        values = None if features is None else self._feature_row(features)
        found = self.nodes.get_indexer(names)
        if (found < 0).any():
            raise ValueError(
                f"{names[found.argmin()]!r} is not a node of the graph, whose ids look like "
                f"{self.nodes[:3].tolist()}."
            )
        if names:
            found = np.unique(found)
            parts = np.ones(len(found), np.float32), found, [0, len(found)]
            vector = self._fitted.from_links(sp.csr_array(parts, (1, len(self.nodes))), values)
        elif values is not None:
            vector = self._fitted.from_features(values)
        else:
            raise ValueError("A newcomer needs at least one link, or features that are not all 0.")
        return vector[0].astype(self.vectors.matrix.dtype)

    def _feature_row(self, given: Any) -> np.ndarray | None:
        """Return ``[1, features]``, or None for zeros, which stand for no features."""
        if self._fitted.features is None:
            raise ValueError("This refiner was fitted without features. Give links alone.")
        width = len(self._fitted.features.projection)
        if isinstance(given, Tensor):
            given = given.detach().cpu().to_dense().float().numpy()
        row = given.toarray() if sp.issparse(given) else np.asarray(given)
        if row.dtype.kind not in "biuf" or row.shape not in ((width,), (1, width)):
            raise ValueError(
                f"A newcomer's features are one row of {width} numbers, not {row.dtype} of shape "
                f"{list(row.shape)}. Encode a raw table with read_features, newcomers included."
            )
        if not np.isfinite(row).all():
            raise ValueError("The newcomer's features hold NaN or infinite values.")
        return row.reshape(1, -1).astype(np.float32) if row.any() else None

    def save(self, path: Path | str) -> None:
        """Write one safetensors file, which `load` reads without the graph."""
        write_refiner(path, self.vectors, self.nodes, self._fitted)

    @classmethod
    def load(cls, path: Path | str) -> "Refiner":
        """Read a saved refiner. Reading runs no code."""
        return cls(*read_refiner(path))


def fit(
    graph: Any,
    embeddings: Tensor | np.ndarray | Vectors,
    *,
    features: Any = None,
    max_degree: int = MAX_DEGREE,
    objective: Objective = "classification",
    similarity: Similarity = "cosine",
    seed: int = 0,
) -> Refiner:
    """Refine as `refine` does, and keep what is needed to embed nodes that arrive later."""
    method = Repair(objective=objective, similarity=similarity)
    return Refiner.of(Alignment.of(graph, embeddings, max_degree, features), method, seed)
