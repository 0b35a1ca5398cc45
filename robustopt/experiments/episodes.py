"""N-way K-shot episodes from labelled tensors, or from any torch ``Dataset``."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from numpy.random import Generator
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from robustopt._torch.trees import tensors, tree_map, tree_map_only
from robustopt.experiments.class_splits import ClassSplit, class_splits
from robustopt.experiments.parts import Source, Split
from robustopt.extension.settings import Settings
from robustopt.tasks import Tasks, batched, is_graph, plain


@dataclass(frozen=True)
class Items:
    """Labelled items.

    Attributes:
        y: Each item's position in ``classes``, or -1 if it has no label.
        classes: The labels.
        fetch: Returns the inputs of the items at some positions. Without it, tasks hold those.
    """

    y: np.ndarray
    classes: list[Any]
    fetch: Callable[[Tensor], Any] | None = None
    noun: ClassVar[str] = "samples"


class Episodes(Settings):
    """Uniform episodes, from disjoint training, validation and test classes.

    The data is a pair ``(x, y)``, an object with those attributes, or a ``Dataset`` of such pairs.
    ``x`` may be a tuple or a mapping of tensors, and the labels may be numbers or text.
    It may also be a list of graphs, or of sequences of unequal length, which each task pads with
    zeros. Graphs that hold their label in ``y`` need no pair.

    Attributes:
        ways: Classes in an episode.
        shots: Support samples for each class.
        queries: Queries for each class.
        test_classes: The test classes, or their number; by default a fifth, and at least ``ways``.
        validation_classes: The validation classes, or their number; by default as many again if
            that leaves enough for training, and otherwise none.
        train_classes: The training classes; by default, all the others.
        max_splits: Every set of test classes is held out in turn, unless there are more sets than
            this; then this many are drawn.

    Examples:
        >>> data = torch.randn(500, 8), torch.arange(500) % 25
        >>> split = ro.Episodes(ways=5, shots=1, queries=3).split(data)
        >>> split.train(16).query_x.shape
        torch.Size([16, 15, 8])
    """

    ways: Annotated[int, Field(ge=2)] = 5
    shots: PositiveInt = 1
    queries: PositiveInt = 5
    test_classes: PositiveInt | list[int | str] | None = None
    validation_classes: NonNegativeInt | list[int | str] | None = None
    train_classes: list[int | str] | None = None
    max_splits: PositiveInt = 1

    def split(self, data: Any, seed: int = 0) -> Split:
        """Return one split. Its sources, such as ``split.train(32)``, need no generator."""
        return self.splits(data, np.random.default_rng(seed))[0]

    def splits(self, data: Any, rng: Generator) -> list[Split]:
        items = self.items(data)

        def source(classes: list[Any]) -> Source:
            return self._source(items, classes, rng.spawn(1)[0])

        return [
            Split(
                train=source(train),
                validation=source(validation) if validation else None,
                test=source(test),
                outputs=self.ways,
            )
            for train, validation, test in self.class_splits(items, rng)
        ]

    def class_splits(self, data: Any, rng: Generator) -> list[ClassSplit]:
        """Return the classes of each split."""
        if not (classes := self.items(data).classes):
            raise ValueError("Episodes need labels, and the data has none.")
        chosen = self.train_classes, self.validation_classes, self.test_classes
        usual = self.held_out(len(classes))
        return class_splits(classes, self.ways, usual, *chosen, self.max_splits, rng)

    def source(self, data: Any, classes: Sequence[Any] | None = None) -> Source:
        """Return a source of episodes among some classes; by default, among all."""
        items = self.items(data)
        return self._source(
            items, items.classes if classes is None else classes, np.random.default_rng(0)
        )

    def items(self, data: Any) -> Items:
        """Read the data. A subclass may read other kinds."""
        return data if isinstance(data, Items) else _items(data)

    def held_out(self, classes: int) -> int:
        """Return how many classes are held out by default."""
        return max(self.ways, classes // 5)

    def choose(
        self, items: Any, members: list[np.ndarray], count: int, rng: Generator
    ) -> np.ndarray:
        """Return ``[episodes, ways, shots + queries]`` positions, given those of each class."""
        classes = rng.random((count, len(members))).argsort(axis=1)[:, : self.ways]
        sizes = np.array([len(each) for each in members])
        places = self.distinct(sizes[classes], self.shots + self.queries, rng)
        return np.concatenate(members)[(sizes.cumsum() - sizes)[classes, None] + places]

    def tasks(self, chosen: np.ndarray) -> Tasks:
        """Divide ``[episodes, ways, shots + queries]`` into support sets and queries."""
        labels = np.broadcast_to(np.arange(self.ways)[:, None], chosen.shape)
        parts = slice(self.shots), slice(self.shots, None)
        arrays = [
            a[:, :, part].reshape(len(chosen), -1) for part in parts for a in (chosen, labels)
        ]
        return Tasks(*(torch.from_numpy(array.copy()) for array in arrays))

    @staticmethod
    def distinct(sizes: np.ndarray, count: int, rng: Generator) -> np.ndarray:
        """Draw ``count`` distinct numbers below each size, in random order."""
        found = rng.integers(sizes[..., None], size=(*sizes.shape, count))
        # Rows without a repeat are uniform already, and drawing them at once is much faster.
        for row in zip(*np.nonzero((np.diff(np.sort(found)) == 0).any(-1)), strict=True):
            found[row] = rng.choice(sizes[row], count, replace=False)
        return found

    def _source(self, items: Items, classes: Sequence[Any], own: Generator) -> Source:
        if len(classes) < self.ways:
            raise ValueError(f"{self.ways}-way tasks need that many classes, not {len(classes)}.")
        order, place = items.y.argsort(kind="stable"), {c: n for n, c in enumerate(items.classes)}
        ends = items.y[order].searchsorted(np.arange(len(place) + 1))
        if unknown := [label for label in classes if label not in place]:
            raise ValueError(f"The data has no class {unknown[0]!r}.")
        members = [order[ends[place[label]] : ends[place[label] + 1]] for label in classes]
        for label, found in zip(classes, members, strict=True):
            if len(found) < self.shots + self.queries:
                raise ValueError(
                    f"Class {label} has too few {items.noun}: {len(found)}, where "
                    f"{self.shots} shot(s) and {self.queries} queries are needed. Lower these, or "
                    "leave the class out."
                )
        return _Draws(partial(self._draw, items, members), items.fetch, own)

    def _draw(self, items: Items, members: list[np.ndarray], count: int, rng: Generator) -> Tasks:
        return self.tasks(self.choose(items, members, count, rng))


@dataclass(frozen=True)
class _Draws:
    """A source of tasks. A backbone that prepares its own inputs gets those of `indices`."""

    indices: Source
    fetch: Callable[[Tensor], Any] | None
    own: Generator = field(repr=False)

    def __call__(self, count: int, rng: Generator | None = None) -> Tasks:
        tasks = self.indices(count, rng or self.own)
        return tasks if self.fetch is None else tasks.map_inputs(self.fetch)


def _items(data: Any) -> Items:
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and _holds_graphs(data):
        data = data, [graph.y.item() for graph in data]
    if isinstance(data, TensorDataset):
        *inputs, y = data.tensors
        data = inputs[0] if len(inputs) == 1 else tuple(inputs), y
    elif hasattr(data, "x") and hasattr(data, "y"):
        data = data.x, data.y
    if isinstance(data, tuple) and len(data) == 2 and _is_listed(data[0]):
        if len(data[0]) != len(labels := data[1]):
            raise ValueError(f"x must have an item for each of the {len(labels)} labels.")
        fetch = partial(_loaded, data[0].__getitem__)
    elif isinstance(data, tuple) and len(data) == 2:
        x = dict(data[0]) if isinstance(data[0], Mapping) else data[0]
        x, labels = tree_map_only(np.ndarray, torch.as_tensor, x), data[1]
        if not tensors(x) or {len(part) for part in tensors(x)} != {len(labels)}:
            raise ValueError(f"x must be tensors with a row for each of the {len(labels)} labels.")
        fetch = partial(_rows, x)
    elif hasattr(data, "__getitem__") and not isinstance(data, IterableDataset | Mapping):
        listed = getattr(data, "target_transform", 0) is None and hasattr(data, "targets")
        labels = data.targets if listed else [data[index][-1] for index in range(len(data))]
        fetch = partial(_loaded, partial(_inputs, data))
    else:
        raise TypeError(f"Give (x, y) or an indexed Dataset of pairs, not a {type(data).__name__}.")
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    labels = np.array([label.tolist() if hasattr(label, "tolist") else label for label in labels])
    if labels.ndim != 1 or (labels.dtype.kind == "f" and (labels != labels.round()).any()):
        raise ValueError("Episodes need one class for each item, as a whole number or as text.")
    classes, places = np.unique(labels, return_inverse=True)
    return Items(places, classes.tolist(), fetch)


def _rows(x: Any, index: Tensor) -> Any:
    return tree_map_only(Tensor, lambda part: part[index], x)


def _holds_graphs(data: Any) -> bool:
    is_indexed = not (is_graph(data) or isinstance(data, Mapping | IterableDataset))
    return is_indexed and len(data) > 2 and is_graph(data[0])


def _is_listed(x: Any) -> bool:
    return isinstance(x, list) or _holds_graphs(x)


def _inputs(dataset: Any, position: int) -> Any:
    *inputs, _ = dataset[position]
    return inputs[0] if len(inputs) == 1 else tuple(inputs)


def _loaded(item: Callable[[int], Any], index: Tensor) -> Any:
    tasks = ([plain(item(position)) for position in task] for task in index.tolist())
    return batched([tree_map(_collated, *samples, is_leaf=_is_numbers) for samples in tasks])


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, int | float) for each in value)


def _collated(*samples: Any) -> Any:
    if is_graph(samples[0]):
        return sys.modules["torch_geometric.data"].Batch.from_data_list(samples)
    if np.ndim(samples[0]):
        return pad_sequence([torch.as_tensor(sample) for sample in samples], batch_first=True)
    return default_collate(list(samples))
