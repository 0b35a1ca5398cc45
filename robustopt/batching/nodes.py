"""The steps of a trace, the nodes that run them on a batch, and the plain ways to add a node.

A value is either *batched*, with a first axis of tasks, or shared by all tasks.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustopt._torch.dispatch import schema
from robustopt._torch.trees import tree_leaves

VJP = Callable[..., Tensor]
"""``vjp(grad, output, *inputs)``, the vector-Jacobian product of a node for one of its inputs."""

ROW = "row"
"""The form of a vector that is only added to, or multiplied with, the rows of a layer."""


class Ref(int):
    """The number of a value, where it stands among a step's arguments."""


class Step(NamedTuple):
    """One operation, which changes none of its arguments.

    Attributes:
        op: The operator.
        args: All its positional arguments, with a `Ref` for each tensor.
        kwargs: Its keywords.
        outputs: The values that it makes.
        tracked: Whether gradients were on.
        outcome: What Python got to know about the values: a number, or the results' shapes.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[int, ...]
    tracked: bool
    outcome: Any = None

    @property
    def inputs(self) -> list[int]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Ref)]

    @property
    def is_list(self) -> bool:
        """Whether the operator returns a list, even of one tensor."""
        return str(schema(self.op).returns[0].type).startswith("List")


@dataclass(slots=True, eq=False)
class Node:
    """One operation on all tasks.

    Attributes:
        run: Computes the outputs from the inputs.
        inputs: Numbers of values.
        outputs: Numbers of values.
        vjps: The derivative for each input, where it is written out.
        forms: The form in which each input would best be kept, if it is a parameter.
        rowwise: Whether it treats the entries of a task's first axis separately.
        kind: ``"view"`` takes no memory, ``"stop"`` passes no gradient, ``"random"`` draws numbers,
            ``"masked"`` reduces the real samples, ``"variable"`` is what a gradient is taken by,
            and ``"guard"`` checks that the trace holds.
        calls: About how many small operations it takes as long as.
    """

    run: Callable[..., Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    vjps: Sequence[VJP | None] = ()
    forms: Sequence[Any] = ()
    rowwise: bool = False
    kind: str = ""
    calls: float = 1


@dataclass(frozen=True)
class Statistic:
    """A value of which a buffer keeps the running mean, after multiplying it by a correction."""

    buffer: int
    value: int
    momentum: float
    correction: float


class Builder:
    """Collects the nodes that stand for a trace's steps.

    Attributes:
        shapes: Each value's shape in one task.
        batched: The values that have an axis of tasks.
        adapted: The given values that adapt.
        tasks: The value that holds the number of tasks.
        nothing: A value that holds None, for a missing argument.
        transposed: For the transpose of a matrix, that matrix.
        mask: A value that tells the real samples from padding, ``[tasks, samples]``.
        padded: The values whose first axis may hold padding.
    """

    def __init__(
        self,
        values: list[Tensor],
        batched: Iterable[int],
        adapted: Iterable[int],
        padded: Iterable[int],
    ) -> None:
        self.shapes = [tuple(value.shape) for value in values]
        self.dtypes = [value.dtype for value in values]
        self.is_cpu = all(value.is_cpu for value in values)
        self.batched, self.adapted = set(batched), set(adapted)
        self.nodes: list[Node] = []
        self.statistics: list[Statistic] = []
        self.transposed: dict[int, int] = {}
        self.tasks, self.nothing, self.mask = (self.value((), torch.long) for _ in range(3))
        self.padded = set(padded)
        self._unshaped: dict[int, int] = {}
        self._shaped: dict[tuple[int, tuple[int, ...]], int] = {}

    def value(self, shape: Iterable[int], dtype: torch.dtype) -> int:
        self.shapes.append(tuple(shape))
        self.dtypes.append(dtype)
        return len(self.shapes) - 1

    def add(self, node: Node) -> None:
        if self.tasks in node.inputs or not self.batched.isdisjoint(node.inputs):
            self.batched.update(node.outputs)
        if node.kind != "masked" and not self.padded.isdisjoint(node.inputs):
            self.padded.update(node.outputs)
        self.nodes.append(node)

    def apply(
        self, run: Any, inputs: Sequence[int], shape: Iterable[int], dtype: Any = None, **how: Any
    ) -> int:
        """Add a node with one output, by default of its first input's type, and return that."""
        output = self.value(shape, dtype or self.dtypes[inputs[0]])
        self.add(Node(run, tuple(inputs), (output,), **how))
        return output

    def reshaped(self, x: int, shape: Iterable[int]) -> int:
        x, shape = self._unshaped.get(x, x), tuple(shape)
        old, lead = self.shapes[x], int(x in self.batched)
        if shape == old:
            return x
        if (x, shape) not in self._shaped:
            # The last axis is left open, because the span learner narrows the inputs.
            size = (*shape[:-1], -1) if shape and all(shape) else shape
            self._shaped[x, shape] = new = self.apply(
                lambda x: x.reshape(x.shape[:lead] + size),
                [x],
                shape,
                vjps=[lambda grad, _, x: grad.reshape(x.shape)],
                rowwise=old[:1] == shape[:1],
                kind="view",
            )
            self._unshaped[new] = x
        return self._shaped[x, shape]

    def is_reshape(self, x: int) -> bool:
        return x in self._unshaped

    def broadcast(self, x: int) -> int:
        if x in self.batched:
            return x
        shape = self.shapes[x]
        return self.apply(lambda x, n: x.expand(n, *shape), [x, self.tasks], shape, kind="view")

    def detached(self, x: int) -> int:
        return self.apply(Tensor.detach, [x], self.shapes[x], rowwise=True, kind="stop")

    def converted(self, x: int, like: int) -> int:
        dtype = self.dtypes[like]
        return self.apply(lambda x: x.to(dtype), [x], self.shapes[x], dtype, rowwise=True)

    def channels_first(self, rows: int, shape: Sequence[int]) -> int:
        """Turn rows of channels into ``[samples, channels, *size]``, without moving any memory."""
        if len(shape) == 2:
            return rows
        size = shape[0], *shape[2:]
        return self.apply(lambda y: y.unflatten(1, size).movedim(-1, 2), [rows], shape, kind="view")

    def spares_rows(self, step: Step) -> bool:
        """Tell whether the step's argument ``dim`` names only axes after the first."""
        names = [argument.name for argument in schema(step.op).arguments]
        dims = dict(zip(names, step.args, strict=False)).get("dim")
        rank = max(len(self.shapes[value]) for value in (step.inputs[0], step.outputs[0]))
        dims = [dims] if isinstance(dims, int) else dims or []
        return bool(dims and rank) and all(dim % rank for dim in dims)


def on_all_samples(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Run a layer with shared weights on the samples of all tasks together."""

    def run(x: Tensor, *weights: Any) -> Tensor:
        return layer(channels_last(x.flatten(0, 1)), *weights).unflatten(0, x.shape[:2])

    return run


def channels_last(x: Tensor) -> Tensor:
    return x.to(memory_format=torch.channels_last) if x.ndim == 4 else x
