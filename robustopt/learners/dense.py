"""The stacked learner for a multilayer perceptron, with its backward pass written out."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from robustopt.algorithms.descent import Order
from robustopt.learners.chain import Activation, Linear
from robustopt.learners.stacked import StackedLearner
from robustopt.objectives import BatchObjective, Objective


class DenseLearner(StackedLearner):
    """On small tensors a call to autograd costs more than the arithmetic, so a step makes none.

    The step is made of differentiable operations, and autograd gives the second order.
    """

    def fit(self, x: Tensor, objective: Objective, weight: float) -> None:
        assert isinstance(objective, BatchObjective)
        second_order = self.order is Order.SECOND
        with torch.set_grad_enabled(second_order):
            values = self.trace(x)
            slopes = list(self._pull(values, objective.gradient(values[-1])))
        tensors, rates = self.tensors, self._rates
        with torch.set_grad_enabled(self.order is not Order.NONE):
            for (matrix, bias), inputs, slope in slopes:
                if matrix in rates:
                    inputs = (
                        inputs.detach() if inputs.requires_grad and not second_order else inputs
                    )
                    self._step(matrix, inputs, slope, -weight * rates[matrix])
                if bias is not None and bias in rates:
                    step = -weight * rates[bias]
                    tensors[bias] = torch.add(tensors[bias], slope.sum(1, True), alpha=step)

    def input_gradient(self, x: Tensor, objective: Objective) -> Tensor:
        assert isinstance(objective, BatchObjective)
        with torch.no_grad():
            values = self.trace(x)
            *_, (first, _, slope) = self._pull(values, objective.gradient(values[-1], total=True))
            return self._backward(first.weight, slope)

    def _pull(self, values: list[Tensor], slope: Tensor) -> Iterator[tuple[Linear, Tensor, Tensor]]:
        """Yield each linear layer, last first, with its inputs and the slope at its outputs."""
        layers = self.chain.layers
        for depth in range(len(layers) - 1, -1, -1):
            layer = layers[depth]
            if isinstance(layer, Activation):
                slope = layer.pull(slope, values[depth], values[depth + 1])
                continue
            yield layer, values[depth], slope
            if depth:
                slope = self._backward(layer.weight, slope)

    def _backward(self, weight: str, slope: Tensor) -> Tensor:
        return torch.bmm(slope, self.tensors[weight].mT)

    def _step(self, weight: str, inputs: Tensor, slope: Tensor, size: float) -> None:
        self.tensors[weight] = torch.baddbmm(self.tensors[weight], inputs.mT, slope, alpha=size)

    @cached_property
    def _rates(self) -> dict[str, float]:
        return {name: float(rate) for name, rate in zip(self._adapted, self.rates, strict=True)}
