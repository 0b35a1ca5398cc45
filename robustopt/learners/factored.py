"""The dense learner for wide layers and few samples: updates stay as their two thin factors.

A step adds ``inputs^T slope`` to a weight. While all those rows are few beside the layer's widths,
it is cheaper to keep them and share the prior than to give each task a copy of the weight.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from robustopt.learners.chain import Linear
from robustopt.learners.dense import DenseLearner

_SMALLEST = 2**13
"""Below this many weights, the extra operations cost more than the copies."""


def worth_factoring(module: nn.Module, layers: Sequence[Any], rank: int) -> set[str]:
    """Name the weights that are much larger than the factors of an update of this rank."""
    weights = {f.weight: module.get_parameter(f.weight) for f in layers if isinstance(f, Linear)}
    return {
        name
        for name, weight in weights.items()
        if weight.numel() >= max(_SMALLEST, rank * sum(weight.shape))
    }


class FactoredLearner(DenseLearner):
    """Each weight in ``factored`` is ``prior + left^T right``, and its `tensors` hold the prior.

    It never forms the adapted weights, so it cannot serve a rule that reads them.
    """

    def __init__(self, *args: Any, factored: Collection[str]) -> None:
        self._factored = factored
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        super().__init__(*args)

    @property
    def copies(self) -> list[Tensor]:
        return [self.tensors[name] for name in self._adapted if name not in self._factored]

    def _forward(self, layer: Linear, x: Tensor) -> Tensor:
        if layer.weight not in self._factored:
            return super()._forward(layer, x)
        y = _shared_product(x, self.tensors[layer.weight])
        if layer.weight in self._factors:
            left, right = self._factors[layer.weight]
            y = torch.baddbmm(y, torch.bmm(x, left.mT), right)
        return y if layer.bias is None else y + self.tensors[layer.bias]

    def _backward(self, weight: str, slope: Tensor) -> Tensor:
        if weight not in self._factored:
            return super()._backward(weight, slope)
        pulled = _shared_product(slope, self.tensors[weight].mT)
        if weight not in self._factors:
            return pulled
        left, right = self._factors[weight]
        return torch.baddbmm(pulled, torch.bmm(slope, right.mT), left)

    def _step(self, weight: str, inputs: Tensor, slope: Tensor, size: float) -> None:
        if weight not in self._factored:
            super()._step(weight, inputs, slope, size)
        elif weight not in self._factors:
            self._factors[weight] = inputs, size * slope
        else:
            left, right = self._factors[weight]
            if left is inputs:
                self._factors[weight] = left, torch.add(right, slope, alpha=size)
            else:
                self._factors[weight] = (
                    torch.cat([left, inputs], 1),
                    torch.cat([right, size * slope], 1),
                )

    def _spread(self, name: str, per_run: Sequence[Tensor]) -> Tensor:
        if name not in self._factored:
            return super()._spread(name, per_run)
        return per_run[0].mT if len(per_run) == 1 else torch.stack(list(per_run)).mT


def _shared_product(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply every task's samples by its run's weight, as one matrix product for each run."""
    if weight.ndim == 2:
        return x @ weight
    return torch.bmm(x.reshape(len(weight), -1, x.shape[-1]), weight).view(*x.shape[:2], -1)
