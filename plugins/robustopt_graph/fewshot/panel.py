"""Fits every expert to a task's examples, and tests each on examples that it did not see."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from robustopt_graph.fewshot import experts
from robustopt_graph.fewshot.spaces import REFERENCES, Spaces

EXPERTS = (
    "means",
    "ridge on embeddings",
    "ridge on own",
    "ridge on neighbours",
    "ridge on all",
    "spreading",
    "votes",
    "trees",
    "size",
    "scarcity",
)
TRAITS = "one", "features", "narrow", "linked", "sparse", "1/shots", "examples", "1/ways"
_FOLDS, _ENOUGH = 5, 2000
_UNSEEN = 10
"""Every class counts as this much larger, since a few examples do not tell how common it is."""


class Panel:
    """The experts of one task. Their scores are ``[nodes, classes, experts]``.

    The last two read no node. One is the log of the class's size. The other, one over the root of
    its number of examples, makes up for the others' bias against a class that has few.

    Args:
        spaces: The graph.
        z: Its nodes' embeddings.
        nodes: The examples.
        y: Their classes, 0, 1, ..., each of which occurs.
        new: Marks the classes that join known ones. They count as being of the usual size.
    """

    def __init__(
        self,
        spaces: Spaces,
        z: Tensor,
        nodes: np.ndarray,
        y: np.ndarray,
        new: np.ndarray | None = None,
    ) -> None:
        self._spaces, self._z, self._nodes, self._y = spaces, z, nodes, y
        self._counts = counts = np.bincount(y)
        self._sizes = counts + _UNSEEN
        if new is not None and not new.all():
            self._sizes = self._sizes + new * counts[~new].mean()
        trees, self._out_of_bag = experts.trees(spaces, nodes, y)
        self._experts = [*self._fitted(nodes, y), trees]
        task = [np.mean(1 / counts), len(y) / (len(y) + 100), 2 / len(counts)]
        self.traits = torch.tensor([1, *spaces.traits, *task], dtype=torch.float32)

    def __call__(self, queries: np.ndarray) -> Tensor:
        return _stacked([expert(queries) for expert in self._experts], self._sizes, self._counts)

    def crowd(self, among: np.ndarray | None = None) -> Tensor:
        """Return the mean and the variance of the scores of nodes that are not examples."""
        among = self._spaces.shuffled[: REFERENCES + len(self._nodes)] if among is None else among
        others = among[~np.isin(among, self._nodes)][:REFERENCES]
        if len(others) < 2:
            return torch.zeros(2, len(self._counts), len(EXPERTS))
        return torch.stack(torch.var_mean(self(others), 0)[::-1])

    def held_out(self, enough: int = _ENOUGH) -> tuple[Tensor, Tensor]:
        """Return the scores of so many examples or a few more, and their classes."""
        scores, truth = [torch.empty(0, len(self._counts), len(EXPERTS))], self._y[:0]
        for held, score in self.folds(enough):
            scores.append(score(held))
            if len(truth := np.concatenate([truth, self._y[held]])) >= enough:
                break
        return torch.cat(scores), torch.from_numpy(truth)

    def folds(self, most: int | None = None) -> Iterator[tuple[np.ndarray, experts.Scores]]:
        """Yield some examples' places, and what scores them unseen. A lone one is never held."""
        spaces, nodes, y, counts = self._spaces, self._nodes, self._y, self._counts
        turn = np.where(counts[y] > 1, experts.ranks(spaces, nodes, y) % _FOLDS, -1)
        for fold in range(turn.max() + 1):
            held = np.flatnonzero(turn == fold)
            held = held[spaces.order[nodes[held]].argsort()[:most]]
            fitted = *self._fitted(np.delete(nodes, held), np.delete(y, held)), self._out_of_bag
            yield held, partial(self._scored, fitted)

    def _scored(self, fitted: Sequence[experts.Scores], places: np.ndarray) -> Tensor:
        return _stacked([each(self._nodes[places]) for each in fitted], self._counts, self._counts)

    def _fitted(self, nodes: np.ndarray, y: np.ndarray) -> list[experts.Scores]:
        s = self._spaces
        return [
            experts.means(s, self._z, nodes, y),
            *(experts.ridge(s, parts, nodes, y) for parts in s.ridge_inputs(self._z)),
            experts.spreading(s, nodes, y),
            experts.votes(s, nodes, y),
        ]


def _stacked(scores: list[Tensor], sizes: np.ndarray, counts: np.ndarray) -> Tensor:
    constant = (torch.tensor(v).float().expand_as(scores[0]) for v in (np.log(sizes), counts**-0.5))
    stacked = torch.stack([*scores, *constant], -1)
    return stacked.sub_(stacked.mean(1, keepdim=True))
