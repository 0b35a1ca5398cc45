"""Differentiable gradient descent: the inner update of MAML and its relatives."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

Rate = float | Tensor

FIRST_ORDER_PASS: ContextVar[bool] = ContextVar("first_order_pass", default=False)
"""Set while the sharpness-aware optimizer gathers the first-order direction of Eq. 5."""


class Order(IntEnum):
    """How much of the adaptation the meta-gradient sees."""

    NONE = 0
    FIRST = 1
    SECOND = 2


@dataclass(frozen=True, kw_only=True)
class Descent:
    """Says that a learner adapts by plain gradient descent, which lets the core batch it.

    Attributes:
        module: The model, holding the prior.
        rates: The inner rate of each adapted parameter, by its name in ``named_parameters()``.
            A rate is a number, or a tensor that broadcasts to the parameter and may be learned.
        first_order: Treat the inner gradients as constants.
        start: ``start(model, x, y)`` returns, by name, the adapted parameters that begin at a
            function of one task's support set instead of the prior, such as its class means.
    """

    module: nn.Module
    rates: Mapping[str, Rate]
    first_order: bool = False
    start: Callable[[Any, Any, Tensor], Mapping[str, Tensor]] | None = None

    def limited(self, order: Order) -> Order:
        """Return the order that this descent gives where the caller asks for one."""
        return min(order, Order.FIRST) if self.first_order else order


def descend(
    weights: Sequence[Tensor], slopes: Sequence[Tensor | None], rates: Sequence[Rate]
) -> list[Tensor]:
    """Return ``weight - rate * slope`` for each weight; an unused weight has no slope."""
    return [
        weight
        if slope is None
        else torch.addcmul(weight, rate, slope, value=-1)
        if isinstance(rate, Tensor)
        else torch.add(weight, slope, alpha=-rate)
        for weight, slope, rate in zip(weights, slopes, rates, strict=True)
    ]


def release(weight: Tensor) -> Tensor:
    """Cut a weight from its history, leaving it ready for the next inner gradient."""
    return weight if weight.is_leaf else weight.detach().requires_grad_()
