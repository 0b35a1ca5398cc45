"""Few-shot tasks, alone and in batches."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt._torch.trees import tensors, tree_flatten, tree_map, tree_map_only, tree_unflatten

Inputs = Any
"""What a model takes: one object, a tuple of positional arguments or a dict of keywords."""


class Task(NamedTuple):
    """One task: adapt to the support set, then be judged on the query set."""

    support_x: Inputs
    support_y: Any
    query_x: Inputs
    query_y: Any


class Scored(NamedTuple):
    """Inputs on which a model is not just called, but scored by ``function(model, x, y)``."""

    x: Inputs
    y: Any
    function: Callable[..., Tensor]


@dataclass(frozen=True, eq=False)
class Ragged:
    """A value for each task, where those cannot be padded into one tensor: graphs, for instance."""

    values: Sequence[Any]

    def __getitem__(self, index: slice | Tensor) -> "Ragged":
        places = torch.arange(len(self.values), device="cpu")
        chosen = places[index.cpu() if isinstance(index, Tensor) else index]
        return Ragged([self.values[place] for place in chosen.tolist()])

    def to(self, device: torch.device | str) -> "Ragged":
        # A graph moves in place, so it is a copy that moves.
        def moved(leaf: Any) -> Any:
            return (
                (copy.copy(leaf) if is_graph(leaf) else leaf).to(device)
                if hasattr(leaf, "to")
                else leaf
            )

        return Ragged(tree_map(moved, list(self.values)))


@dataclass(frozen=True)
class Tasks:
    """A batch of tasks. Every tensor is ``[tasks, samples, ...]``.

    Iterating yields each `Task` without its padding, and a slice is a smaller batch. Inputs and
    targets may be tuples or mappings of tensors, and `query_y` may be None for `predict`.
    `pad` makes a batch of any list of tasks.

    Attributes:
        support_mask: True for the real support samples, where tasks differ in size.
        query_mask: True for the real query samples.

    Examples:
        >>> x, y = torch.randn(32, 5, 8), torch.arange(5).repeat(32, 1)
        >>> tasks = ro.Tasks(x, y, x + 0.1, y)
        >>> len(tasks), len(tasks[:4])
        (32, 4)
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
            if isinstance(getattr(self, name), Ragged):
                continue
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
        count = len(self)
        for name, value in vars(self).items():
            for leaf in tensors(value):
                if leaf.shape[:1] != (count,):
                    raise ValueError(
                        f"{name} has shape {list(leaf.shape)}, but support_y holds {len(self)} "
                        "tasks. The first axis of every tensor counts the tasks."
                    )

    @classmethod
    def pad(cls, tasks: Iterable[Sequence[Any]]) -> "Tasks":
        """Batch ``(support_x, support_y, query_x, query_y)`` tuples of any size and kind.

        Samples are padded and masked. Inputs that differ in more than their number, such as graphs
        or sequences of unequal length, are kept task by task as they are.
        """
        return cls(**_fields(list(tasks), always_masked=True))

    @classmethod
    def cat(cls, batches: Sequence["Tasks"]) -> "Tasks":
        """Join batches of the same shape."""
        return batches[0] if len(batches) == 1 else cls(**joined([vars(b) for b in batches]))

    def __len__(self) -> int:
        y = self.support_y
        return len(y.values) if isinstance(y, Ragged) else tensors(y)[0].shape[0]

    def __getitem__(self, index: slice | Tensor) -> "Tasks":
        return self._map(lambda values: values[index])

    def __iter__(self) -> Iterator[Task]:
        parts = (self.support_x, self.support_y), (self.query_x, self.query_y)
        supports, queries = map(unbound, parts, (self.support_mask, self.query_mask))
        return (Task(*support, *query) for support, query in zip(supports, queries, strict=True))

    @property
    def device(self) -> torch.device:
        y = self.support_y
        found = tensors(y.values[0] if isinstance(y, Ragged) else y)
        return found[0].device if found else torch.get_default_device()

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(value, Ragged) for value in vars(self).values())

    @property
    def is_padded(self) -> bool:
        return self.support_mask is not None or self.query_mask is not None

    def trimmed(self) -> "Tasks":
        """Drop the padding, if all tasks have equally many real samples."""
        return as_batch(list(self))

    def tensors(self) -> list[Tensor]:
        """Return every tensor, also those of graphs and of other `Ragged` values."""
        values = [v.values if isinstance(v, Ragged) else [v] for v in vars(self).values()]
        return tensors(*(x.to_dict() if is_graph(x) else x for part in values for x in part))

    def to(self, device: torch.device | str) -> "Tasks":
        """Move every tensor to a device."""
        return self._map(lambda values: values.to(device))

    def map_inputs(self, function: Callable[[Inputs], Inputs]) -> "Tasks":
        """Apply a function to the support and query inputs, such as a look-up of node ids."""
        return replace(self, support_x=function(self.support_x), query_x=function(self.query_x))

    def _map(self, function: Callable[[Any], Any]) -> "Tasks":
        def mapped(value: Any) -> Any:
            if isinstance(value, Tensor | Ragged):
                return function(value)
            return None if value is None else tree_map_only(Tensor, function, value)

        return Tasks(*map(mapped, vars(self).values()))


AnyTasks = Tasks | Sequence[Sequence[Any]]
"""A batch, or a list of ``(support_x, support_y, query_x, query_y)`` of any shapes."""


def as_batch(tasks: AnyTasks) -> Tasks:
    """Like `Tasks.pad`, but without masks where there is no padding."""
    return tasks if isinstance(tasks, Tasks) else Tasks(**_fields(list(tasks), always_masked=False))


def _fields(tasks: list[Sequence[Any]], always_masked: bool) -> dict[str, Any]:
    if not tasks or any(len(task) != 4 for task in tasks):
        raise ValueError(
            "Give one or more tasks, each as (support_x, support_y, query_x, query_y). For a "
            "learn2learn Taskset, call robustopt_learn2learn.draw(taskset, count, shots)."
        )
    columns = [list(map(plain, column)) for column in zip(*tasks, strict=True)]
    fields: dict[str, Any] = {}
    for name, (xs, ys) in ("support", columns[:2]), ("query", columns[2:]):
        is_unlabelled = name == "query" and all(y is None for y in ys)
        rows = [tensors(value)[:1] for value in (xs if is_unlabelled else ys)]
        counts, mask = [len(found[0]) if found and found[0].ndim else 0 for found in rows], None
        if all(counts) and (always_masked or len(set(counts)) > 1):
            mask = prefix_mask(counts, max(counts), rows[0][0].device)
        x, y = (
            batched(values, mask, counts) if all(counts) else Ragged(values) for values in (xs, ys)
        )
        y = None if is_unlabelled else y
        if isinstance(x if is_unlabelled else y, Ragged):
            x, mask = Ragged(xs), None
        fields |= {f"{name}_x": x, f"{name}_y": y, f"{name}_mask": mask}
    return fields


def batched(values: Sequence[Any], mask: Tensor | None = None, counts: Any = None) -> Any:
    """Return a value of each task as one with an axis of tasks, or else as `Ragged`.

    Args:
        values: Tensors, or containers of them.
        mask: Which samples of the result are real. Without it, the tensors must be of one shape.
        counts: The number of each task's samples, which the first axes must then have.
    """
    if all(isinstance(value, Tensor) for value in values):
        leaves, structures = [[value] for value in values], [None]
    else:
        leaves, structures = map(list, zip(*map(tree_flatten, values), strict=True))
    if any(structure != structures[0] for structure in structures):
        return Ragged(values)
    found = []
    for parts in zip(*leaves, strict=True):
        if not all(isinstance(part, Tensor) for part in parts):
            if any(part is not parts[0] for part in parts) or len(leaves[0]) == 1:
                return Ragged(values)
            found.append(parts[0])
            continue
        kinds = {(part.shape[mask is not None :], part.dtype, part.layout) for part in parts}
        is_aligned = mask is None or [part.shape[:1] for part in parts] == [(n,) for n in counts]
        if len(kinds) > 1 or not is_aligned or parts[0].layout is not torch.strided:
            return Ragged(values)
        found.append(torch.stack(parts) if mask is None else padded(parts, mask))
    return found[0] if structures[0] is None else tree_unflatten(found, structures[0])


def prefix_mask(counts: Sequence[int], width: int, device: torch.device) -> Tensor:
    """Return ``[tasks, width]``, true for the first so many entries of each row."""
    return torch.arange(width, device=device) < torch.tensor(counts, device=device)[:, None]


def padded(parts: Sequence[Tensor], mask: Tensor) -> Tensor:
    """Put each task's rows where the mask is true, and zeros elsewhere."""
    rows = torch.cat(list(parts))
    return rows.new_zeros(*mask.shape, *rows.shape[1:]).index_put_((mask,), rows)


def repeating(x: Any, mask: Tensor | None) -> Any:
    """Fill the padding with a real sample, on which a model and a loss are sure to be finite."""
    if mask is None:
        return x
    tasks, samples = (torch.arange(size, device=mask.device) for size in mask.shape)
    rows = (
        samples.where(mask, mask.byte().argmax(1, True)) + len(samples) * tasks[:, None]
    ).flatten()
    return tree_map_only(Tensor, lambda t: t.flatten(0, 1).index_select(0, rows).view(t.shape), x)


def is_graph(x: Any) -> bool:
    """Tell whether this is a ``Data`` or a ``Batch`` of torch-geometric's."""
    return hasattr(type(x), "__cat_dim__")


def call(model: Callable[..., Any], x: Inputs) -> Any:
    """Run a model on its inputs."""
    if isinstance(x, Scored):
        # The function may mark an input for gradients, which must not last into the next pass.
        return x.function(model, tree_map_only(Tensor, _fresh, x.x), x.y)
    if isinstance(x, tuple):
        return model(*x)
    return model(**x) if isinstance(x, Mapping) else model(x)


def _fresh(x: Tensor) -> Tensor:
    return x.view_as(x) if x.is_floating_point() and x.layout is torch.strided else x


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
    """Concatenate nested tensors along their axis of tasks, padding any other with zeros."""
    return batches[0] if len(batches) == 1 else tree_map(_cat, *batches)


def _cat(*leaves: Any) -> Any:
    if isinstance(leaves[0], Ragged):
        return Ragged([value for leaf in leaves for value in leaf.values])
    if not isinstance(leaves[0], Tensor):
        return leaves[0]
    shapes = {leaf.shape[1:] for leaf in leaves}
    if len(shapes) > 1:
        most = [max(sizes) for sizes in zip(*shapes, strict=True)][::-1]
        ends = ([m - n for m, n in zip(most, leaf.shape[:0:-1], strict=True)] for leaf in leaves)
        leaves = tuple(map(F.pad, leaves, ([n for e in end for n in (0, e)] for end in ends)))
    return torch.cat(leaves)


def unbound(batch: Any, mask: Tensor | None) -> Iterator[Any]:
    """Yield each task's part of nested tensors, without its padding."""
    leaves, structure = tree_flatten(batch)
    first = next(leaf for leaf in leaves if isinstance(leaf, Tensor | Ragged))
    tasks = len(first.values if isinstance(first, Ragged) else first)
    counts = None if mask is None else mask.sum(1).tolist()

    def parts(leaf: Any) -> Sequence[Any]:
        if not isinstance(leaf, Tensor):
            return leaf.values if isinstance(leaf, Ragged) else [leaf] * tasks
        found = leaf.unbind() if mask is None else leaf[mask].split(counts)
        # Autograd lets nothing write in place to one of several views.
        return [part.clone() for part in found] if leaf.requires_grad else found

    for task in zip(*map(parts, leaves), strict=True):
        yield tree_unflatten(task, structure)
