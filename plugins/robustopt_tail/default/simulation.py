"""Training tasks: heads that are cut down to tails, in a copy of the whole graph."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator

import robustopt as ro
from robustopt_tail import neighbours
from robustopt_tail.default.context import Context
from robustopt_tail.problem import Problem

_SHARE = 0.15
_MOST_TASKS, _MOST_VALUES, _MOST_COPIES, _MOST_LINKS = 2000, 10**6, 10, 10**7


def simulate(problem: Problem, targets: np.ndarray, rng: Generator) -> tuple[ro.Tasks, np.ndarray]:
    """Return tasks that ask for the direction of a head's target, and the head of each.

    Only a few heads are cut in each copy, which leaves their surroundings much as they were.
    """
    heads, most = problem.heads, min(_MOST_TASKS, _MOST_VALUES // problem.x.shape[1])
    count = min(int(_SHARE * len(heads)), most)
    copies = min(_MOST_COPIES, most // count, max(_MOST_LINKS // problem.links.nnz, 1))
    # The less linked a head is, the more it is like a tail.
    chance = 1 / problem.degree[heads]
    batches, owners = [], []
    for _ in range(copies):
        nodes = rng.choice(heads, count, replace=False, p=chance / chance.sum())
        copy = thinned(problem, nodes, rng)
        nodes = nodes[copy.degree[nodes] > 0]
        rows = neighbours.sample(copy.links, nodes, problem.max_degree, rng)
        wanted = F.normalize(torch.from_numpy(targets[nodes]))
        batches.append(Context.of(copy, rng).tasks(rows, wanted))
        owners.append(nodes)
    return ro.Tasks.cat(batches), np.concatenate(owners)


def thinned(problem: Problem, nodes: np.ndarray, rng: Generator) -> Problem:
    """Leave these heads as few links as tails have, and forget their vectors (link dropout)."""
    kept = neighbours.sample(problem.links, nodes, problem.max_degree, rng)
    wanted = rng.integers(1, problem.max_degree, len(nodes), endpoint=True)
    kept = rng.permuted(kept, axis=1)
    kept[np.arange(problem.max_degree) >= wanted[:, None]] = neighbours.NONE
    row, other = problem.links[nodes].nonzero()
    cut = (kept[row] != other[:, None]).all(1)
    links = neighbours.without(problem.links, nodes[row[cut]], other[cut])
    hidden = np.isin(np.arange(len(problem.x)), nodes)
    # A tail next to a head learned its vector from that head, and would give the answer away.
    hidden |= (problem.links @ hidden > 0) & ~problem.is_head
    x, _ = neighbours.filled(links, problem.x, ~hidden)
    return replace(problem, links=links, x=x, guessed=problem.guessed | hidden)
