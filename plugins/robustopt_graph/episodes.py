"""N-way K-shot episodes of nodes."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from numpy.random import Generator
from pydantic import Field, NonNegativeInt, PositiveInt

import robustopt as ro
from robustopt_graph.class_splits import ClassSplit, class_splits
from robustopt_graph.graph import Graph, as_graph


class Episodes(ro.Settings):
    """Uniform episodes, from disjoint training, validation and test classes.

    Attributes:
        ways: Classes in an episode.
        shots: Support nodes for each class.
        queries: Query nodes for each class.
        test_classes: The test classes, or their number; by default, ``ways``.
        validation_classes: The validation classes, or their number; by default, ``ways`` if that
            leaves enough for training, and otherwise none.
        train_classes: The training classes; by default, all the others.
        max_splits: Every set of test classes is held out in turn, unless there are more sets than
            this; then this many are drawn.
    """

    ways: Annotated[int, Field(ge=2)] = 2
    shots: PositiveInt = 1
    queries: PositiveInt = 12
    test_classes: PositiveInt | list[int | str] | None = None
    validation_classes: NonNegativeInt | list[int | str] | None = None
    train_classes: list[int | str] | None = None
    max_splits: PositiveInt = 21

    def splits(self, data: Any, rng: Generator) -> list[ro.Split]:
        graph = as_graph(data)
        return [
            ro.Split(
                train=self.source(graph, train),
                validation=self.source(graph, validation) if validation else None,
                test=self.source(graph, test),
                outputs=self.ways,
            )
            for train, validation, test in self.class_splits(graph, rng)
        ]

    def class_splits(self, data: Any, rng: Generator) -> list[ClassSplit]:
        """Return the classes of each split."""
        classes = as_graph(data).classes.tolist()
        if not classes:
            raise ValueError("Episodes need labelled nodes, and the graph has none.")
        held_out = self.validation_classes, self.test_classes
        return class_splits(classes, self.ways, self.train_classes, *held_out, self.max_splits, rng)

    def source(self, data: Any, classes: Sequence[Any]) -> ro.Source:
        """Return a source of episodes among some classes."""
        graph = as_graph(data)
        members = [np.flatnonzero(graph.y == graph.classes.get_loc(label)) for label in classes]
        for label, nodes in zip(classes, members, strict=True):
            if len(nodes) < self.shots + self.queries:
                raise ValueError(
                    f"Class {label} has too few nodes: {len(nodes)}, where {self.shots} shot(s) "
                    f"and {self.queries} queries are needed. Lower these, or unlabel the class."
                )
        return partial(self._draw, graph, members)

    def _draw(
        self, graph: Graph, members: list[np.ndarray], count: int, rng: Generator
    ) -> ro.Tasks:
        classes = rng.random((count, len(members))).argsort(axis=1)[:, : self.ways]
        sizes = np.array([len(nodes) for nodes in members])
        places = _distinct(sizes[classes], self.shots + self.queries, rng)
        nodes = np.concatenate(members)[(sizes.cumsum() - sizes)[classes, None] + places]
        self._revise(graph, nodes, [[members[c] for c in row] for row in classes], rng)
        labels = np.broadcast_to(np.arange(self.ways)[:, None], nodes.shape)
        parts = slice(self.shots), slice(self.shots, None)
        arrays = [
            array[:, :, part].reshape(count, -1) for part in parts for array in (nodes, labels)
        ]
        return ro.Tasks(*(torch.from_numpy(array.copy()) for array in arrays))

    def _revise(self, graph: Graph, nodes: np.ndarray, members: Any, rng: Generator) -> None:
        """Change the uniform draw ``[episodes, ways, shots + queries]`` in place."""


class FarEpisodes(Episodes):
    """Episodes whose queries lie far from every support node.

    Attributes:
        distance: The fewest hops from the support set. A class with too few such nodes gives its
            farthest ones.
    """

    distance: Annotated[int, Field(ge=2)] = 4

    def _revise(self, graph: Graph, nodes: np.ndarray, members: Any, rng: Generator) -> None:
        for episode, classes in zip(nodes, members, strict=True):
            hops = graph.distances(episode[:, : self.shots].ravel(), self.distance)
            for row, candidates in zip(episode, classes, strict=True):
                order = np.argsort(hops[candidates] + rng.random(len(candidates)))
                row[self.shots :] = candidates[order[-self.queries :]]


def _distinct(sizes: np.ndarray, count: int, rng: Generator) -> np.ndarray:
    """Draw ``count`` distinct numbers below each size, in random order."""
    found = rng.integers(sizes[..., None], size=(*sizes.shape, count))
    # Rows without a repeat are uniform already, and drawing them at once is much faster.
    for row in zip(*np.nonzero((np.diff(np.sort(found)) == 0).any(-1)), strict=True):
        found[row] = rng.choice(sizes[row], count, replace=False)
    return found
