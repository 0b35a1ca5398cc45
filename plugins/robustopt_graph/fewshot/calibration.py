"""Turns scores into probabilities that held-out examples bear out."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_FACTORS = torch.logspace(-1.5, 1.5, 61)
_MOST_ROWS = 4000


def sharpening(logits: Tensor, y: Tensor, guess: float, bias: Tensor | float = 0) -> float:
    """Return the factor for logits under which the labels are most likely (temperature scaling).

    A log-normal prior around ``guess`` keeps a few lucky examples from claiming certainty.
    """
    rows = slice(None, None, 1 + len(y) // _MOST_ROWS)
    logits, y = guess * logits[rows].cpu(), y[rows].cpu()
    losses = [F.cross_entropy(factor * logits + bias, y, reduction="sum") for factor in _FACTORS]
    return guess * float(_FACTORS[(torch.stack(losses) + 2 * _FACTORS.log().square()).argmin()])


def folds(y: np.ndarray, count: int, seed: int) -> Iterator[np.ndarray]:
    """Yield masks that hold out each example once, with every class spread evenly over them."""
    shuffled = np.random.default_rng(seed).permutation(len(y))
    turn = np.empty(len(y), int)
    turn[shuffled[y[shuffled].argsort(kind="stable")]] = np.arange(len(y)) % count
    return (turn == fold for fold in range(min(count, len(y))))


def out_of_fold(
    run: Callable[[np.ndarray, np.ndarray, np.ndarray], Tensor], nodes: np.ndarray, y: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Return logits that ``run(examples, labels, queries)`` gave to unseen examples, and labels.

    A class's only example is never held out.
    """
    masks = [held & (np.bincount(y)[y] > 1) for held in folds(y, 3, 0)]
    logits = torch.cat([run(nodes[~held], y[~held], nodes[held]) for held in masks if held.any()])
    return logits, torch.from_numpy(np.concatenate([y[held] for held in masks]))
