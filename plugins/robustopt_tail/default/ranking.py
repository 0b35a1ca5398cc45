"""Turns tails' vectors so that their cosines rank likely links first.

Each tail's unit vector ``z`` ascends ``z . E[u] - t log mean exp(z . u' / t)``. Here ``u`` is where
a short random walk from the tail ends, ``u'`` is any node, and ``t`` is the temperature. That is
the log-likelihood of the walk's end under a softmax of cosines. The expectation is exact.
"""

from collections.abc import Callable

import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from robustopt_tail import neighbours
from robustopt_tail.problem import Problem

_LENGTHS = (0.35, 0.25, 0.15, 0.15, 0.1)
"""The chance that a walk takes 1, 2, ... steps."""

_TEMPERATURE, _STEPS, _RATE, _MOMENTUM = 0.25, 24, 0.6, 0.7
_RIVALS, _AT_ONCE, _MOST_WORK = 512, 8192, 10**8


def rank_tails(problem: Problem, rng: Generator) -> tuple[Tensor, Tensor]:
    """Return unit vectors for all nodes with the tails' turned, and `ends` of them.

    The tails move together, since each is a candidate for the others.
    """
    unit, tails = F.normalize(torch.from_numpy(problem.x)), torch.from_numpy(problem.tails)
    walk = neighbours.averaging(problem.links)
    first_step = walk[problem.tails]
    # On a dense graph the walks cost most and change least, so they are redone less often.
    every = min(1 + _STEPS * len(_LENGTHS) * walk.nnz // _MOST_WORK, _STEPS // 3)
    pull = unit[tails]

    def attraction(step: int, z: Tensor) -> Tensor:
        nonlocal pull
        unit[tails] = z
        if step % every == 0:
            pull = torch.from_numpy(first_step @ ends(walk, unit).numpy())
        return pull

    unit[tails] = ascend(unit[tails], attraction, unit, tails, rng)
    return unit, ends(walk, unit)


def ends(walk: sp.csr_array, unit: Tensor) -> Tensor:
    """Return the expected end of a walk whose first step has reached each node."""
    total = _LENGTHS[-1] * unit.numpy()
    for chance in _LENGTHS[-2::-1]:
        total = chance * unit.numpy() + neighbours.product(walk, total)
    return torch.from_numpy(total)


def ascend(
    z: Tensor,
    attraction: Callable[[int, Tensor], Tensor],
    unit: Tensor,
    places: Tensor,
    rng: Generator,
) -> Tensor:
    """Climb with momentum on the unit sphere.

    Args:
        z: The unit vectors to turn.
        attraction: Returns ``E[u]`` for each, given the step and where they now are.
        unit: The unit vectors of all nodes, from which rivals are drawn.
        places: The row of each ``z`` in ``unit``, so that it is not its own rival.
        rng: Draws the rivals.
    """
    velocity = torch.zeros_like(z)
    for step in range(_STEPS):
        pull = attraction(step, z)
        drawn = torch.from_numpy(rng.choice(len(unit), min(_RIVALS, len(unit)), replace=False))
        rivals, pushes = unit[drawn], []
        for part, own in zip(z.split(_AT_ONCE), places.split(_AT_ONCE), strict=True):
            scores = (part @ rivals.T / _TEMPERATURE).masked_fill_(own[:, None] == drawn, -1e4)
            pushes.append(scores.softmax(1) @ rivals)
        slope = pull - torch.cat(pushes)
        velocity = _MOMENTUM * velocity + slope - (slope * z).sum(1, keepdim=True) * z
        z = F.normalize(z + _RATE * (1 - step / _STEPS) * velocity)
    return z
