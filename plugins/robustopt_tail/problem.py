"""What every method is given: links, base vectors, and which nodes are heads and tails."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp

from robustopt_io import Graph

MAX_DEGREE = 5
"""The slides call a node a tail if it has at most this many neighbours."""

Similarity = Literal["cosine", "dot"]


@dataclass(frozen=True, eq=False)
class Problem:
    """A graph with base embeddings.

    Attributes:
        links: The adjacency matrix: symmetric and binary, with no self-loops.
        x: A float32 vector for each node.
        max_degree: A node with at most this many neighbours is a tail.
        guessed: True where a vector is a stand-in for one that was not given.
        features: A row of numbers for each node, if there are any.
    """

    links: sp.csr_array
    x: np.ndarray
    max_degree: int = MAX_DEGREE
    guessed: np.ndarray | np.bool_ = np.False_
    features: np.ndarray | sp.csr_array | None = None

    @cached_property
    def degree(self) -> np.ndarray:
        """The number of distinct other neighbours of each node."""
        return np.diff(self.links.indptr)

    @cached_property
    def is_head(self) -> np.ndarray:
        """True for the nodes whose vectors are trusted, and kept."""
        return (self.degree > self.max_degree) & ~self.guessed

    @cached_property
    def heads(self) -> np.ndarray:
        return np.flatnonzero(self.is_head)

    @cached_property
    def tails(self) -> np.ndarray:
        """The nodes to refine: all but heads and isolated nodes."""
        return np.flatnonzero(~self.is_head & (self.degree > 0))

    @cached_property
    def known(self) -> np.ndarray:
        """True for the nodes that came with a vector."""
        return ~np.broadcast_to(self.guessed, len(self.x))

    @property
    def graph(self) -> Graph:
        """The links alone, with the nodes named by their positions."""
        return Graph(self.links, pd.RangeIndex(len(self.x)), None, np.full(len(self.x), -1))

    def standardised(self) -> tuple["Problem", np.ndarray, float]:
        """Return the problem with the heads at a mean distance of 1 from the origin.

        Also return the centre and the radius that take its vectors back. Without heads to
        measure, all nodes count.
        """
        trusted = (self.x[self.heads] if len(self.heads) > 1 else self.x).astype(float)
        centre = trusted.mean(0)
        radius = float(np.linalg.norm(trusted - centre, axis=1).mean())
        x = ((self.x - centre) / (radius or 1)).astype(np.float32)
        return replace(self, x=x), centre, radius

    def with_tails(self, vectors: np.ndarray) -> np.ndarray:
        """Return all the vectors, with these in place of the tails' own."""
        x = self.x.copy()
        x[self.tails] = vectors
        return x

    def divided_heads(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return heads to train on, and the fifth that is held out to choose the step to keep."""
        held, rest = np.split(rng.permutation(self.heads), [-(-len(self.heads) // 5)])
        return rest, held


Method = Callable[[Problem, int], np.ndarray]
"""``method(problem, seed)`` returns a new vector for each of ``problem.tails``."""

Base = Callable[[Graph, int], np.ndarray]
"""``base(graph, seed)`` returns a float32 vector for each node, in the graph's order."""
