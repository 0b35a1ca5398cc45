"""The nodes of a batched computation, and the plain ways to add one.

A value is either *spread*, with a first axis of tasks, or shared by all tasks.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.recording import Recording

Pull = Callable[..., Tensor]
"""``pull(slope, output, *inputs)`` carries a slope from a node's output to one of its inputs."""

ROW = "row"
"""The form of a vector that is only added to, or multiplied with, the rows of a layer."""


@dataclass(slots=True, eq=False)
class Node:
    """One operation on all tasks.

    Attributes:
        run: Computes the outputs from the inputs.
        inputs: Numbers of values.
        outputs: Numbers of values.
        pulls: The derivative for each input, where it is written out.
        forms: The form in which each input would best be kept, if it is a parameter.
        rowwise: Whether it treats the entries of a task's first axis separately.
        kind: ``"view"`` takes no memory, ``"stop"`` passes no gradient, ``"random"`` draws numbers
            and ``"guard"`` checks that the recording holds.
        calls: About how many small operations it takes as long as.
    """

    run: Callable[..., Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    pulls: Sequence[Pull | None] = ()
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


class Wiring:
    """Collects the nodes that stand for a recording's steps.

    Attributes:
        shapes: Each value's shape in one task.
        spread: The values that have an axis of tasks.
        adapted: The given values that adapt.
        tasks: The value that holds the number of tasks.
        nothing: A value that holds None, for a missing argument.
        transposed: For the transpose of a matrix, that matrix.
    """

    def __init__(self, recording: Recording, spread: Iterable[int], adapted: Iterable[int]) -> None:
        self.shapes = [tuple(value.shape) for value in recording.values]
        self.dtypes = [value.dtype for value in recording.values]
        self.is_cpu = all(value.is_cpu for value in recording.values)
        self.spread, self.adapted = set(spread), set(adapted)
        self.nodes: list[Node] = []
        self.statistics: list[Statistic] = []
        self.transposed: dict[int, int] = {}
        self.tasks, self.nothing = (self.value((), torch.long) for _ in range(2))
        self._unshaped: dict[int, int] = {}
        self._shaped: dict[tuple[int, tuple[int, ...]], int] = {}

    def value(self, shape: Iterable[int], dtype: torch.dtype) -> int:
        self.shapes.append(tuple(shape))
        self.dtypes.append(dtype)
        return len(self.shapes) - 1

    def add(self, node: Node) -> None:
        if self.tasks in node.inputs or not self.spread.isdisjoint(node.inputs):
            self.spread.update(node.outputs)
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
        old, lead = self.shapes[x], int(x in self.spread)
        if shape == old:
            return x
        if (x, shape) not in self._shaped:
            # The last axis is left open, because the span learner narrows the inputs.
            size = (*shape[:-1], -1) if shape and all(shape) else shape
            self._shaped[x, shape] = new = self.apply(
                lambda x: x.reshape(x.shape[:lead] + size),
                [x],
                shape,
                pulls=[lambda slope, _, x: slope.reshape(x.shape)],
                rowwise=old[:1] == shape[:1],
                kind="view",
            )
            self._unshaped[new] = x
        return self._shaped[x, shape]

    def is_reshape(self, x: int) -> bool:
        return x in self._unshaped

    def spread_out(self, x: int) -> int:
        if x in self.spread:
            return x
        shape = self.shapes[x]
        return self.apply(lambda x, n: x.expand(n, *shape), [x, self.tasks], shape, kind="view")

    def detached(self, x: int) -> int:
        return self.apply(Tensor.detach, [x], self.shapes[x], rowwise=True, kind="stop")

    def converted(self, x: int, dtype: torch.dtype) -> int:
        return self.apply(lambda x: x.to(dtype), [x], self.shapes[x], dtype, rowwise=True)
