"""Turns tails' vectors so that their cosines or dot products rank likely links first.

Each tail's direction ``z`` ascends ``z . E[k] - t log mean exp(z . k' / t)``. Here ``k`` is the key
of the node where a short random walk from the tail ends, ``k'`` is any node's, and ``t`` is the
temperature. That is the log-likelihood of the walk's end under a softmax. The expectation is exact.
A key is a node's direction for cosines, and its vector for dot products.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
from numpy.random import Generator

from robustopt_tail import neighbours
from robustopt_tail.geometry import lengths, unit
from robustopt_tail.problem import Problem, Similarity

_LENGTHS, _ODD_LENGTHS = (0.45, 0.25, 0.15, 0.15), (0.6, 0.0, 0.4)
"""The chance that a walk takes 1, 2, ... steps. Between users and items, only odd walks count."""

_TEMPERATURE, _STEPS, _RATE, _MOMENTUM = 0.17, 16, 0.6, 0.7
_NEWCOMER_STEPS = 24
_RIVALS, _AT_ONCE, _MOST_WORK = 512, 8192, 10**7


@dataclass(frozen=True, eq=False)
class Ranking:
    """The repair for links.

    Attributes:
        keys: The key of each node.
        ends: The expected key at the end of a walk whose first step has reached each node.
        sides: See `neighbours.sides`.
        length: The length that a newcomer is given.
        temperature: ``t``.
    """

    keys: np.ndarray
    ends: np.ndarray
    sides: np.ndarray
    length: float
    temperature: float = _TEMPERATURE

    @classmethod
    def fit(
        cls, problem: Problem, similarity: Similarity, rng: Generator
    ) -> tuple["Ranking", np.ndarray]:
        """Return the repair and the tails' directions. They turn together, being mutual rivals."""
        tails, size, sides = problem.tails, lengths(problem.x), neighbours.sides(problem.links)
        trusted = size[problem.heads] if len(problem.heads) else size
        scale = size / (np.sqrt(np.mean(trusted**2)) or 1) if similarity == "dot" else size > 0
        scale = scale.astype(np.float32)
        keys, walk = unit(problem.x) * scale, neighbours.averaging(problem.links)
        chances, first_step = _ODD_LENGTHS if sides.any() else _LENGTHS, walk[tails]
        # On a dense graph the walks cost most and change least, so they are redone less often.
        every = 2 + _STEPS * walk.nnz // _MOST_WORK
        pull, ends = first_step @ keys, keys

        def attraction(step: int, z: np.ndarray) -> np.ndarray:
            nonlocal pull, ends
            keys[tails] = z * scale[tails]
            if step % every == 0:
                ends = _ends(walk, keys, chances)
                pull = first_step @ ends
            return pull

        # A node is no rival of itself, nor of its own side.
        groups = np.where(sides == 0, np.arange(len(keys)) + 2, sides)
        start = unit(unit(problem.x[tails]) + unit(pull))
        z = _ascend(start, attraction, keys, groups, groups[tails], _TEMPERATURE, _STEPS, rng)
        keys[tails] = z * scale[tails]
        length = float(np.median(size[tails] if len(tails) else size))
        return cls(keys, ends, sides, length), z

    def newcomer(self, row: sp.csr_array) -> np.ndarray:
        """Return the direction for a row of links."""
        pull, rng = neighbours.averaging(row) @ self.ends, np.random.default_rng(0)
        side = -np.sign(self.sides[row.indices].sum(keepdims=True))
        groups = np.where(self.sides == 0, 2, self.sides)
        schedule = self.temperature, _NEWCOMER_STEPS
        return _ascend(unit(pull), lambda *_: pull, self.keys, groups, side, *schedule, rng)


def _ends(walk: sp.csr_array, keys: np.ndarray, chances: tuple[float, ...]) -> np.ndarray:
    total = chances[-1] * keys
    for chance in chances[-2::-1]:
        total = chance * keys + neighbours.product(walk, total)
    return total


def _ascend(
    z: np.ndarray,
    attraction: Callable[[int, np.ndarray], np.ndarray],
    keys: np.ndarray,
    groups: np.ndarray,
    own: np.ndarray,
    temperature: float,
    steps: int,
    rng: Generator,
) -> np.ndarray:
    """Climb with momentum on the unit sphere.

    Args:
        z: The directions to turn.
        attraction: Returns ``E[k]`` for each, given the step and where they now are.
        keys: The keys of all nodes, from which rivals are drawn.
        groups: The group of each key.
        own: The group of each ``z``, whose members are not its rivals.
        temperature: ``t``.
        steps: Updates.
        rng: Draws the rivals.
    """
    velocity = np.zeros_like(z)
    for step in range(steps):
        slope = attraction(step, z).copy()
        drawn = rng.choice(len(keys), min(_RIVALS, len(keys)), replace=False)
        rivals = torch.from_numpy(keys[drawn])
        for start in range(0, len(z), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            scores = torch.from_numpy(z[part] / temperature) @ rivals.T
            scores.masked_fill_(torch.from_numpy(own[part, None] == groups[drawn]), -1e4)
            slope[part] -= (scores.softmax(1) @ rivals).numpy()
        velocity = _MOMENTUM * velocity + slope - (slope * z).sum(1, keepdims=True) * z
        z = unit(z + _RATE * (1 - step / steps) * velocity)
    return z
