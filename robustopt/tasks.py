"""Few-shot tasks, alone and in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from robustopt._torch.trees import tensors, tree_flatten, tree_map, tree_map_only, tree_unflatten

Inputs = Any
"""What a model takes: one object, a tuple of positional arguments or a dict of keywords."""


class Task(NamedTuple):
    """One task: adapt to the support set, then be judged on the query set."""

    support_x: Inputs
    support_y: Tensor
    query_x: Inputs
    query_y: Tensor


@dataclass(frozen=True)
class Tasks:
    """A batch of tasks. Every tensor is ``[tasks, samples, ...]``.

    Iterating yields each `Task` without its padding, and a slice is a smaller batch.

    Attributes:
        support_mask: True for the real support samples, where tasks differ in size.
        query_mask: True for the real query samples.
    """

    support_x: Inputs
    support_y: Tensor
    query_x: Inputs
    query_y: Tensor
    support_mask: Tensor | None = None
    query_mask: Tensor | None = None

    def __post_init__(self) -> None:
        for name, y, mask in (
            ("support", self.support_y, self.support_mask),
            ("query", self.query_y, self.query_mask),
        ):
            if y.ndim < 2 or 0 in y.shape[:2]:
                raise ValueError(
                    f"{name}_y has shape {list(y.shape)}, but needs [tasks, samples, ...] with at "
                    "least one of each. For a single task, add the first axis with y[None]."
                )
            if mask is not None and (mask.dtype != torch.bool or mask.shape != y.shape[:2]):
                raise ValueError(f"{name}_mask must be boolean, of shape {list(y.shape[:2])}.")
        for name, value in vars(self).items():
            for leaf in tensors(value):
                if leaf.shape[:1] != (len(self),):
                    raise ValueError(
                        f"{name} has shape {list(leaf.shape)}, but support_y holds {len(self)} "
                        "tasks. The first axis of every tensor counts the tasks."
                    )

    @classmethod
    def pad(cls, tasks: Iterable[Sequence[Any]]) -> "Tasks":
        """Batch ``(support_x, support_y, query_x, query_y)`` tuples of unequal size."""
        padded = [(*task, *(y.new_ones(len(y), dtype=bool) for y in task[1::2])) for task in tasks]
        return cls(*tree_map(lambda *rows: pad_sequence(list(rows), batch_first=True), *padded))

    @classmethod
    def cat(cls, batches: Sequence["Tasks"]) -> "Tasks":
        """Join batches of the same shape."""
        return batches[0] if len(batches) == 1 else cls(**joined([vars(b) for b in batches]))

    def __len__(self) -> int:
        return len(self.support_y)

    def __getitem__(self, index: slice | Tensor) -> "Tasks":
        return self._map(lambda tensor: tensor[index])

    def __iter__(self) -> Iterator[Task]:
        supports = unbound((self.support_x, self.support_y), self.support_mask)
        queries = unbound((self.query_x, self.query_y), self.query_mask)
        return (Task(*support, *query) for support, query in zip(supports, queries, strict=True))

    @property
    def device(self) -> torch.device:
        return self.support_y.device

    @property
    def is_padded(self) -> bool:
        return self.support_mask is not None or self.query_mask is not None

    def trimmed(self) -> "Tasks":
        """Drop the padding, if all tasks have equally many real samples."""
        masks = tensors(self.support_mask, self.query_mask)
        if not masks or any(len(mask.sum(1).unique()) > 1 for mask in masks):
            return self
        return Tasks(*tree_map(_stack, *map(tuple, self)))

    def to(self, device: torch.device | str) -> "Tasks":
        """Move every tensor to a device."""
        return self._map(lambda tensor: tensor.to(device))

    def map_inputs(self, function: Callable[[Inputs], Inputs]) -> "Tasks":
        """Apply a function to the support and query inputs, such as a look-up of node ids."""
        return replace(self, support_x=function(self.support_x), query_x=function(self.query_x))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Tasks":
        return Tasks(**tree_map_only(Tensor, function, vars(self)))


AnyTasks = Tasks | Sequence[Sequence[Any]]
"""A batch, or a list of ``(support_x, support_y, query_x, query_y)`` of any shapes."""


def call(model: Callable[..., Any], x: Inputs) -> Any:
    """Run a model on its inputs."""
    if isinstance(x, tuple):
        return model(*x)
    return model(**x) if isinstance(x, dict) else model(x)


def joined(batches: Sequence[Any]) -> Any:
    """Concatenate nested tensors along their axis of tasks."""
    return batches[0] if len(batches) == 1 else tree_map(_cat, *batches)


def _stack(*leaves: Any) -> Any:
    return torch.stack(leaves) if isinstance(leaves[0], Tensor) else leaves[0]


def _cat(*leaves: Any) -> Any:
    return torch.cat(leaves) if isinstance(leaves[0], Tensor) else leaves[0]


def unbound(batch: Any, mask: Tensor | None) -> Iterator[Any]:
    """Yield each task's part of nested tensors, without its padding."""
    leaves, structure = tree_flatten(batch)
    for task in range(len(tensors(*leaves)[0])):
        index = task if mask is None else (task, mask[task])
        yield tree_unflatten([x[index] if isinstance(x, Tensor) else x for x in leaves], structure)
