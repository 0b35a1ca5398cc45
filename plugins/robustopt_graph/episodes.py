"""N-way K-shot episodes of nodes."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
import torch
from numpy.random import Generator
from pydantic import Field, NonNegativeInt, PositiveInt
from torch_geometric.data import Data

import robustopt as ro
from robustopt_graph.class_splits import ClassSplit, class_splits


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
    test_classes: PositiveInt | list[int] | None = None
    validation_classes: NonNegativeInt | list[int] | None = None
    train_classes: list[int] | None = None
    max_splits: PositiveInt = 21

    def splits(self, data: Data, rng: Generator) -> list[ro.Split]:
        return [
            ro.Split(
                train=self.source(data, train),
                validation=self.source(data, validation) if validation else None,
                test=self.source(data, test),
                outputs=self.ways,
            )
            for train, validation, test in self.class_splits(data, rng)
        ]

    def class_splits(self, data: Data, rng: Generator) -> list[ClassSplit]:
        """Return the classes of each split. A label below zero means unlabelled."""
        if data.y is None or data.y.ndim != 1:
            raise ValueError("Episodes need `y` with one class for each node.")
        classes = data.y[data.y >= 0].unique().tolist()
        held_out = self.validation_classes, self.test_classes
        return class_splits(classes, self.ways, self.train_classes, *held_out, self.max_splits, rng)

    def source(self, data: Data, classes: Sequence[int]) -> ro.Source:
        """Return a source of episodes among some classes."""
        labels = data.y.cpu().numpy()
        members = [np.flatnonzero(labels == label) for label in classes]
        for label, nodes in zip(classes, members, strict=True):
            if len(nodes) < self.shots + self.queries:
                raise ValueError(
                    f"Class {label} has too few nodes: {len(nodes)}, where {self.shots} shot(s) "
                    f"and {self.queries} queries are needed. Lower these, or label the class -1."
                )
        return partial(self._draw, data, members)

    def _draw(self, data: Data, members: list[np.ndarray], count: int, rng: Generator) -> ro.Tasks:
        classes = rng.random((count, len(members))).argsort(axis=1)[:, : self.ways]
        nodes = np.array([self._pick(data, [members[c] for c in row], rng) for row in classes])
        labels = np.broadcast_to(np.arange(self.ways)[:, None], nodes.shape)
        parts = slice(self.shots), slice(self.shots, None)
        arrays = [
            array[:, :, part].reshape(count, -1) for part in parts for array in (nodes, labels)
        ]
        return ro.Tasks(*(torch.from_numpy(array.copy()) for array in arrays))

    def _pick(self, data: Data, members: list[np.ndarray], rng: Generator) -> list[np.ndarray]:
        """Return each class's support nodes, followed by its query nodes."""
        size = self.shots + self.queries
        return [nodes[rng.choice(len(nodes), size, replace=False)] for nodes in members]
