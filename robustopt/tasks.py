"""Few-shot tasks, alone and in batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    support_y: Any
    query_x: Inputs
    query_y: Any


@dataclass(frozen=True)
class Tasks:
    """A batch of tasks. Every tensor is ``[tasks, samples, ...]``.

    Iterating yields each `Task` without its padding, and a slice is a smaller batch. Inputs and
    targets may be tuples or mappings of tensors, and `query_y` may be None for `predict`.

    Attributes:
        support_mask: True for the real support samples, where tasks differ in size.
        query_mask: True for the real query samples.
    """

    support_x: Inputs
    support_y: Any
    query_x: Inputs
    query_y: Any = None
    support_mask: Tensor | None = None
    query_mask: Tensor | None = None

    def __post_init__(self) -> None:
        for name in "support_x", "support_y", "query_x", "query_y":
            object.__setattr__(self, name, plain(getattr(self, name)))
        queries = "query_x" if self.query_y is None else "query_y"
        for name, mask in ("support_y", "support_mask"), (queries, "query_mask"):
            if not (found := tensors(getattr(self, name))):
                raise TypeError(
                    f"{name} holds no tensor, but a {type(getattr(self, name)).__name__}."
                )
            shape, real = found[0].shape, getattr(self, mask)
            if len(shape) < 2 or 0 in shape[:2]:
                raise ValueError(
                    f"{name} has shape {list(shape)}, but needs [tasks, samples, ...] with at "
                    "least one of each. For a single task, add the first axis with y[None]."
                )
            if real is not None and (real.dtype != torch.bool or real.shape != shape[:2]):
                raise ValueError(f"{mask} must be boolean, of shape {list(shape[:2])}.")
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

        def masked(task: Sequence[Any]) -> tuple[Any, ...]:
            parts = [plain(part) for part in task]
            counted = (tensors(y, x)[0] for x, y in (parts[:2], parts[2:]))
            return *parts, *(rows.new_ones(len(rows), dtype=torch.bool) for rows in counted)

        return cls(*tree_map(_pad, *map(masked, tasks)))

    @classmethod
    def cat(cls, batches: Sequence["Tasks"]) -> "Tasks":
        """Join batches of the same shape."""
        return batches[0] if len(batches) == 1 else cls(**joined([vars(b) for b in batches]))

    def __len__(self) -> int:
        return tensors(self.support_y)[0].shape[0]

    def __getitem__(self, index: slice | Tensor) -> "Tasks":
        return self._map(lambda tensor: tensor[index])

    def __iter__(self) -> Iterator[Task]:
        supports = unbound((self.support_x, self.support_y), self.support_mask)
        queries = unbound((self.query_x, self.query_y), self.query_mask)
        return (Task(*support, *query) for support, query in zip(supports, queries, strict=True))

    @property
    def device(self) -> torch.device:
        return tensors(self.support_y)[0].device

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
    return model(**x) if isinstance(x, Mapping) else model(x)


def plain(x: Any) -> Any:
    """Turn a mapping whose tensors torch cannot see, such as a ``BatchEncoding``, into a dict."""
    if type(x) is tuple:
        return tuple(map(plain, x))
    return dict(x) if isinstance(x, Mapping) and not tensors(x) else x


def main_tensor(values: Any) -> Tensor:
    """Return the ``logits`` or ``labels`` among several tensors, or else the first with an axis."""
    if isinstance(values, Mapping):
        values = values.get("logits", values.get("labels", values))
    return next(tensor for tensor in tensors(values) if tensor.ndim)


def joined(batches: Sequence[Any]) -> Any:
    """Concatenate nested tensors along their axis of tasks."""
    return batches[0] if len(batches) == 1 else tree_map(_cat, *batches)


def _pad(*leaves: Any) -> Any:
    return pad_sequence(list(leaves), True) if isinstance(leaves[0], Tensor) else leaves[0]


def _stack(*leaves: Any) -> Any:
    return torch.stack(leaves) if isinstance(leaves[0], Tensor) else leaves[0]


def _cat(*leaves: Any) -> Any:
    return torch.cat(leaves) if isinstance(leaves[0], Tensor) else leaves[0]


def unbound(batch: Any, mask: Tensor | None) -> Iterator[Any]:
    """Yield each task's part of nested tensors, without its padding."""
    leaves, structure = tree_flatten(batch)
    for task in range(len(tensors(leaves)[0])):
        index = task if mask is None else (task, mask[task])
        yield tree_unflatten([x[index] if isinstance(x, Tensor) else x for x in leaves], structure)
