"""Skip-gram embeddings of random walks: DeepWalk and node2vec."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import scipy.sparse as sp
from numpy.random import Generator
from pydantic import Field, NonNegativeInt, PositiveInt

import robustopt as ro
from robustopt_io import Graph
from robustopt_tail import neighbours
from robustopt_tail.problem import MAX_DEGREE

_Bias = Annotated[float, Field(ge=0.1, le=10)]
"""Beyond this range, rejection throws away nearly every step."""


class DeepWalk(ro.Settings):
    """Skip-gram on uniform random walks (Perozzi et al., 2014).

    Attributes:
        width: Length of a vector.
        walks: Walks from each node.
        length: Nodes in a walk.
        window: Farthest context, in steps.
        epochs: Passes over the walks.
        negatives: Negative samples for each pair. With 0, the paper's hierarchical softmax.
        boost: How many times more walks start at a tail. Above 1 this is the Biased walk baseline.
        max_degree: A tail has at most this many neighbours.
    """

    width: PositiveInt = 128
    walks: PositiveInt = 10
    length: PositiveInt = 40
    window: PositiveInt = 5
    epochs: PositiveInt = 3
    negatives: NonNegativeInt = 0
    boost: PositiveInt = 1
    max_degree: PositiveInt = MAX_DEGREE

    def __call__(self, graph: Graph, seed: int = 0) -> np.ndarray:
        """Return ``[nodes, width]`` vectors. An isolated node keeps its small random start."""
        try:
            from gensim.models import Word2Vec
        except ImportError as error:
            raise ValueError(
                f"Walks need gensim ({error}). Install it, or use the base graphsage."
            ) from None

        if not graph.adjacency.nnz:
            raise ValueError(
                "The graph has no link between two nodes, so there is nothing to walk."
            )
        model = Word2Vec(
            _Sentences(self.wander(graph, np.random.default_rng(seed)), len(graph)),
            vector_size=self.width,
            window=self.window,
            epochs=self.epochs,
            min_count=0,
            sg=1,
            hs=not self.negatives,
            negative=self.negatives,
            seed=seed % 2**32,
            # A second thread would make the result depend on timing.
            workers=1,
        )
        return model.wv.vectors[[model.wv.key_to_index[node] for node in range(len(graph))]]

    def wander(self, graph: Graph, rng: Generator) -> np.ndarray:
        """Return ``[walks, length]`` nodes, starting from every node that has a link."""
        counts = self.walks * np.where(graph.degree > self.max_degree, 1, self.boost)
        starts = np.arange(len(graph)).repeat(counts * (graph.degree > 0))
        paths = np.empty((self.length, len(starts)), np.int32)
        paths[0] = rng.permutation(starts)
        for place in range(1, self.length):
            paths[place] = self._next(graph.adjacency, paths[:place], rng)
        return paths.T

    def _next(self, links: sp.csr_array, paths: np.ndarray, rng: Generator) -> np.ndarray:
        return neighbours.step(links, paths[-1], rng)


class Node2Vec(DeepWalk):
    """DeepWalk with second-order walks, drawn by rejection (Grover and Leskovec, 2016).

    Attributes:
        p: A step back has weight ``1 / p``.
        q: A step away from the previous node has weight ``1 / q``.
    """

    negatives: NonNegativeInt = 5
    p: _Bias = 1.0
    q: _Bias = 0.5

    def _next(self, links: sp.csr_array, paths: np.ndarray, rng: Generator) -> np.ndarray:
        chosen = super()._next(links, paths, rng)
        waiting = np.arange(len(chosen) if len(paths) > 1 else 0)
        while len(waiting):
            before, offered = paths[-2, waiting], chosen[waiting]
            weight = np.where(neighbours.linked(links, before, offered), 1, 1 / self.q)
            weight[offered == before] = 1 / self.p
            waiting = waiting[rng.random(len(waiting)) * max(1, 1 / self.p, 1 / self.q) > weight]
            chosen[waiting] = neighbours.step(links, paths[-1, waiting], rng)
        return chosen


@dataclass(frozen=True)
class _Sentences:
    """The walks as gensim reads them, after a line for each node that enters it in the lexicon."""

    paths: np.ndarray
    nodes: int

    def __iter__(self) -> Iterator[list[int]]:
        yield from ([node] for node in range(self.nodes))
        yield from map(np.ndarray.tolist, self.paths)
