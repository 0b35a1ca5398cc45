"""The user's loss on a batch of tasks, judged like the model by what it computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.dispatch import aten
from robustopt._torch.trees import tensors
from robustopt.batching.graph import Graph
from robustopt.objectives import BatchObjective, CrossEntropy, Loss, SquaredError
from robustopt.tasks import repeating


@dataclass(frozen=True, eq=False)
class Criterion:
    """A loss, with its graph if it has one. Without one it is called for each task.

    Attributes:
        is_bare: Whether the outputs and the targets are each one tensor, in no container.
    """

    loss: Loss
    graph: Graph | None
    is_bare: bool

    def bind(self, found: Sequence[Tensor], y: Any, mask: Tensor | None) -> BatchObjective:
        """Return the objective for the targets of a batch."""
        if self._closed_form is not None:
            return self._closed_form(self.loss, y, mask)
        graph = self._graph(mask is not None)
        if graph is None:
            return BatchObjective(self.loss, y, mask)
        return _Traced(self.loss, y, mask, graph, found)

    def is_batched(self, padded: bool) -> bool:
        return self._closed_form is not None or self._graph(padded) is not None

    def _graph(self, padded: bool) -> Graph | None:
        is_summed = self.graph is None or not self.graph.trace.steps  # As that of a ModelLoss is.
        return self.graph.padded if padded and self.graph and not is_summed else self.graph

    @cached_property
    def _closed_form(self) -> type[BatchObjective] | None:
        graph = self.graph
        if graph is None or len(graph.nodes) != 1 or not self.is_bare:
            return None
        step, shapes = graph.trace.steps[-1], graph.lowered.shapes
        outputs, y = graph.arguments
        if graph.nodes[0].inputs != (outputs, y) or graph.nodes[0].outputs != step.outputs:
            return None
        if len(shapes[outputs]) == 2 and step.op is aten.cross_entropy_loss.default:
            plain = step.args[2:] == (None, 1, CrossEntropy.IGNORED, 0.0)
            return CrossEntropy if plain and graph.lowered.dtypes[y] == torch.long else None
        if len(shapes[outputs]) == 2 and step.op is aten.mse_loss.default and step.args[2] == 1:
            return SquaredError if shapes[outputs] == shapes[y] else None
        return None


class _Traced(BatchObjective):
    def __init__(
        self, loss: Loss, y: Any, mask: Any, graph: Graph, found: Sequence[Tensor]
    ) -> None:
        super().__init__(loss, y, mask)
        self._graph, self._found, self._targets = graph, found, repeating(y, mask)

    def each(self, outputs: Any) -> Tensor:
        graph, arguments = self._graph, tensors(outputs, self._targets)
        values = graph.opened(arguments, self._found, len(arguments[0]), self.mask)
        return graph.result(graph.rest(graph.fixed_before(values))).flatten()
