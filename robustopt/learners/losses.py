"""The user's loss on a batch of tasks, judged like the model by what it computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.operators import aten
from robustopt._torch.trees import tensors
from robustopt.learners.circuit import Circuit
from robustopt.objectives import BatchObjective, CrossEntropy, Loss, SquaredError


@dataclass(frozen=True, eq=False)
class Criterion:
    """A loss, with its circuit if it has one. Without one it is called for each task.

    Attributes:
        is_bare: Whether the outputs and the targets are each one tensor, in no container.
    """

    loss: Loss
    circuit: Circuit | None
    is_bare: bool

    def bind(self, found: Sequence[Tensor], y: Any, mask: Tensor | None) -> BatchObjective:
        """Return the objective for the targets of a batch."""
        if self._closed_form is not None:
            return self._closed_form(self.loss, y, mask)
        if self.circuit is None or mask is not None:
            return BatchObjective(self.loss, y, mask)
        return _Recorded(self.loss, y, self.circuit, found)

    def is_batched(self, padded: bool) -> bool:
        return self._closed_form is not None or (self.circuit is not None and not padded)

    @cached_property
    def _closed_form(self) -> type[BatchObjective] | None:
        circuit = self.circuit
        if circuit is None or len(circuit.nodes) != 1 or not self.is_bare:
            return None
        step, shapes = circuit.recording.steps[-1], circuit.wiring.shapes
        outputs, y = circuit.arguments
        if circuit.nodes[0].inputs != (outputs, y) or circuit.nodes[0].outputs != step.outputs:
            return None
        if len(shapes[outputs]) == 2 and step.op is aten.cross_entropy_loss.default:
            plain = step.args[2:] == (None, 1, CrossEntropy.IGNORED, 0.0)
            return CrossEntropy if plain and circuit.wiring.dtypes[y] == torch.long else None
        if len(shapes[outputs]) == 2 and step.op is aten.mse_loss.default and step.args[2] == 1:
            return SquaredError if shapes[outputs] == shapes[y] else None
        return None


class _Recorded(BatchObjective):
    def __init__(self, loss: Loss, y: Any, circuit: Circuit, found: Sequence[Tensor]) -> None:
        super().__init__(loss, y, None)
        self._circuit, self._found = circuit, found

    def each(self, outputs: Any) -> Tensor:
        circuit, arguments = self._circuit, tensors(outputs, self.y)
        values = circuit.opened(arguments, self._found, len(arguments[0]))
        return circuit.result(circuit.rest(circuit.fixed_before(values))).flatten()
