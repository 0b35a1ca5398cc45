"""Locality-aware tasks: each node is a small regression, supported by its neighbours."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from pydantic import PositiveInt
from torch import Tensor

import robustopt as ro
from robustopt_io import as_graph
from robustopt_tail import neighbours
from robustopt_tail.neighbours import NONE
from robustopt_tail.problem import MAX_DEGREE, Problem

_FEWEST_HEADS = 10


class LocalityTasks(ro.Settings):
    """A sampler of tasks ``T_v = (S_v, q_v)``. It takes a graph whose features are embeddings.

    An input is the mean vector of a sampled set of nodes within two hops. The query sees only
    the few links that dropout leaves it, and their other ends are the support set. Its own vector
    is its target, and is in no input and no support set.

    Attributes:
        max_degree: A head, which has more neighbours than this, gives a task to train on.
        kept: The links that dropout leaves.
        fanout: The most nodes to sample at the first hop, and from each of those at the second.
        random_support: Draw the support set from all heads instead (the Rand-supp ablation).
    """

    max_degree: PositiveInt = MAX_DEGREE
    kept: PositiveInt = 5
    fanout: tuple[PositiveInt, PositiveInt] = (50, 25)
    random_support: bool = False

    def splits(self, data: Any, rng: Generator) -> Sequence[ro.Split]:
        """Divide the heads: four fifths to train, a tenth to validate and a tenth to test."""
        graph = as_graph(data)
        if not isinstance(graph.features, np.ndarray):
            raise ValueError("Locality-aware tasks need dense embeddings as the graph's features.")
        problem = Problem(graph.adjacency, graph.features, self.max_degree)
        rest, held = self.divide(problem, rng)
        train, validation, test = (
            partial(self.draw, problem, nodes) for nodes in (rest, *np.array_split(held, 2))
        )
        width = problem.x.shape[1]
        return [
            ro.Split(train=train, validation=validation, test=test, outputs=width, loss=F.mse_loss)
        ]

    def divide(self, problem: Problem, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the heads to train on and those to hold out."""
        if len(problem.heads) < _FEWEST_HEADS:
            raise ValueError(
                f"meta-tail2vec needs {_FEWEST_HEADS} heads to learn from, and the graph has "
                f"{len(problem.heads)}. Lower max_degree, or use the default method."
            )
        return problem.divided_heads(rng)

    def draw(self, problem: Problem, nodes: np.ndarray, count: int, rng: Generator) -> ro.Tasks:
        """Return the tasks of some nodes drawn from these."""
        return self.tasks(problem, rng.choice(nodes, count), rng)

    def tasks(self, problem: Problem, nodes: np.ndarray, rng: Generator) -> ro.Tasks:
        """Return the task of each node. Each must have a link."""
        query = nodes[:, None]
        support = kept = neighbours.sample(problem.links, nodes, self.kept, rng)
        if self.random_support:
            places = rng.integers(len(problem.heads) - 1, size=kept.shape)
            # The last head stands in where the draw is the query itself.
            support = np.where(
                problem.heads[places] == query, problem.heads[-1], problem.heads[places]
            )
        near = neighbours.sample(problem.links, support, self.fanout[0], rng)
        near[near == query[..., None]] = NONE
        return ro.Tasks(
            self._mean(problem, near, support, query, rng),
            torch.from_numpy(problem.x[support] * (support != NONE)[..., None]),
            self._mean(problem, kept[:, None], query, query, rng),
            torch.from_numpy(problem.x[query]),
            support_mask=torch.from_numpy(support != NONE),
        )

    def _mean(
        self, problem: Problem, near: np.ndarray, own: np.ndarray, query: np.ndarray, rng: Generator
    ) -> Tensor:
        """Average ``[tasks, samples, first hop]`` nodes and theirs, but for the two targets."""
        far = neighbours.sample(problem.links, near, self.fanout[1], rng).reshape(*own.shape, -1)
        found = np.sort(np.concatenate([near, far], axis=-1))
        real = (found != own[..., None]) & (found != query[..., None])
        real &= np.diff(found, prepend=NONE) > 0
        sizes = real.sum(-1).ravel()
        members, starts = torch.from_numpy(found[real]), torch.from_numpy(sizes.cumsum() - sizes)
        return F.embedding_bag(members, torch.from_numpy(problem.x), starts).unflatten(0, own.shape)
