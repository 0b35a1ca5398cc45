"""Joins a graph and the user's embeddings by their ids, and puts refined vectors back."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import robustopt_io
from robustopt_io import Vectors, as_graph
from robustopt_tail import neighbours
from robustopt_tail.problem import Problem

log = logging.getLogger(__name__)

MOST_DEGREE, MOST_WIDTH = 100, 4096

_NOTES = {
    "isolated": "%d node(s) have no link and keep their vectors, such as %r.",
    "added": "%d node(s) have no vector and get one from their neighbours or features, such as %r.",
    "unreachable": "%d node(s) have no vector and no path to one, and are left out, such as %r.",
    "passed": "%d vector(s) belong to no node of the graph and pass through, such as %r.",
}


@dataclass(frozen=True, eq=False)
class Alignment:
    """The two sides of a refinement: the user's rows, and the problem that a method solves.

    Attributes:
        vectors: The given rows in their order, then a row for each node that had none.
        rows: The row of each of the problem's nodes.
        problem: The part of the graph that has, or can get, a vector.
        odd: The ids that are ``isolated``, ``added``, ``unreachable`` or ``passed`` through.
    """

    vectors: Vectors
    rows: np.ndarray
    problem: Problem
    odd: dict[str, pd.Index]

    @classmethod
    def of(cls, source: Any, embeddings: Any, max_degree: int, features: Any = None) -> "Alignment":
        """Check and join the arguments of `refine`, and log what does not match."""
        check_degree(max_degree)
        named = isinstance(embeddings, Vectors)
        matrix = _matrix(embeddings.matrix if named else embeddings)
        graph = as_graph(source, None if named else len(matrix))
        table = None if features is None else as_graph(graph, features=features).features
        nodes = _distinct(graph.ids.map(str))
        ids = _ids(embeddings, nodes) if named else _by_position(nodes, matrix)
        if (broken := ~(np.abs(matrix) <= np.finfo("f4").max).all(1)).any():
            raise ValueError(
                f"The vector of node {ids[broken][0]!r} holds NaN, or a value beyond float32."
            )

        rows = ids.get_indexer(nodes)
        given = rows >= 0
        x, reached = neighbours.filled(graph.adjacency, matrix[rows].astype(np.float32), given)
        if table is not None:
            # Features reach a node without a path, and with it the rest of its component.
            described = reached | (np.asarray(abs(table).sum(1)) > 0)
            x[~reached] = x[reached].mean(0, dtype=float)
            reached = neighbours.filled(graph.adjacency, x[:, :0], described)[1]
            table = table[np.flatnonzero(reached)]
        added = reached & ~given
        rows[added] = len(ids) + np.arange(added.sum())
        links = graph.adjacency if reached.all() else graph.adjacency[reached][:, reached]
        found = cls(
            Vectors(
                ids.append(nodes[added]),
                np.concatenate([matrix, x[added].astype(matrix.dtype)]),
                embeddings.names if named else None,
            ),
            rows[reached],
            Problem(links, x[reached], int(max_degree), added[reached], table),
            {
                "isolated": nodes[given & (graph.degree == 0)],
                "added": nodes[added],
                "unreachable": nodes[~reached],
                "passed": ids[~ids.isin(nodes)],
            },
        )
        found._report()
        return found

    @property
    def nodes(self) -> pd.Index:
        """The ids of the problem's nodes."""
        return pd.Index(self.vectors.ids)[self.rows]

    def merged(self, tails: np.ndarray) -> Vectors:
        """Return the user's rows with new vectors for the tails that moved, and no other."""
        matrix, problem = self.vectors.matrix.copy(), self.problem
        moved = (tails != problem.x[problem.tails]).any(1)
        matrix[self.rows[problem.tails[moved]]] = tails[moved]
        return self.vectors._replace(matrix=matrix)

    def moved(self, refined: Vectors) -> int:
        """Return how many tails have another vector than they came with."""
        tails = self.problem.tails
        changed = (refined.matrix[self.rows[tails]] != self.vectors.matrix[self.rows[tails]]).any(1)
        return int((changed | ~self.problem.known[tails]).sum())

    def counts(self) -> dict[str, int]:
        """Return how many nodes are of each kind."""
        odd = {kind: len(ids) for kind, ids in self.odd.items()}
        return {"refined": len(self.problem.tails), "heads": len(self.problem.heads), **odd}

    def _report(self) -> None:
        for kind, ids in self.odd.items():
            if len(ids):
                log.warning(_NOTES[kind], len(ids), ids[0])
        most = self.problem.max_degree
        if not len(self.problem.tails):
            log.warning("There are no tails, with 1 to %d neighbours, so no vector changes.", most)
        elif not len(self.problem.heads):
            log.warning("There are no heads, with over %d neighbours, to learn from.", most)


def check_degree(max_degree: int) -> None:
    if not isinstance(max_degree, int | np.integer) or not 1 <= max_degree <= MOST_DEGREE:
        raise ValueError(f"max_degree must be from 1 to {MOST_DEGREE}, not {max_degree!r}.")


def _matrix(given: Any) -> np.ndarray:
    if isinstance(given, Tensor):
        given = given.detach().cpu()
        given = (given.float() if given.dtype == torch.bfloat16 else given).numpy()
    if not isinstance(given, np.ndarray):
        raise TypeError(
            f"Embeddings are a tensor, a NumPy array or Vectors(ids, matrix), not "
            f"{type(given).__name__}."
        )
    if given.ndim != 2 or given.dtype.kind != "f" or not given.size:
        raise ValueError(
            f"Embeddings are [nodes, width] floats, not {given.dtype} of shape {list(given.shape)}."
        )
    if given.shape[1] > MOST_WIDTH:
        raise ValueError(f"The vectors have {given.shape[1]} values; the limit is {MOST_WIDTH}.")
    return given


def _by_position(nodes: pd.Index, matrix: np.ndarray) -> pd.Index:
    if len(nodes) != len(matrix):
        raise ValueError(
            f"There are {len(matrix)} vectors for {len(nodes)} nodes. To match them by their ids, "
            "give Vectors(ids, matrix)."
        )
    return nodes


def _ids(vectors: Vectors, nodes: pd.Index) -> pd.Index:
    count = len(vectors.matrix)
    ids = None if vectors.ids is None else _distinct(pd.Index(vectors.ids).map(str))
    if ids is not None and len(ids) != count:
        raise ValueError(f"There are {len(ids)} ids for {count} vectors.")
    return robustopt_io.matched("The matrix of vectors", ids, count, nodes)


def _distinct(ids: pd.Index) -> pd.Index:
    if ids.has_duplicates:
        raise ValueError(f"The id {ids[ids.duplicated()][0]!r} is given twice.")
    return ids
