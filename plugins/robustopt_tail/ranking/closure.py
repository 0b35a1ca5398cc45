"""Judges vectors that remember their links, by the triangles that they would close."""

import numpy as np
import torch

from robustopt_tail import neighbours
from robustopt_tail.geometry import unit
from robustopt_tail.problem import Problem, Similarity

_BEST = 10


def closure(problem: Problem, x: np.ndarray, queries: np.ndarray, similarity: Similarity) -> float:
    """Return how often a walk of two steps from a query ends among its ten best non-neighbours.

    It is in percent, and leaves out the walks that turn back. Missing links mostly close triangles,
    so it follows hits@10 and needs no link to be held out.
    """
    keys = torch.from_numpy(unit(x) if similarity == "cosine" else x)
    scores, (rows, middle) = keys[queries] @ keys.T, problem.links[queries].nonzero()
    scores[rows, middle] = scores[np.arange(len(queries)), queries] = -np.inf
    best = scores.topk(min(_BEST, len(x))).indices.numpy()
    hits = neighbours.linked(problem.links, middle[:, None], best[rows]).sum(1)
    onwards = 1 / problem.degree[middle]
    found, possible = (np.bincount(rows, each) for each in (hits * onwards, 1 - onwards))
    return 100 * float(np.mean(found / possible.clip(1e-9) * (possible > 0)))
