"""Differentiable gradient descent: the inner update of MAML and its relatives."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from robustopt.algorithms.optimizers import InnerOptimizer

T = TypeVar("T")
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
    """Says that a learner adapts by gradient descent, which lets the core batch it.

    Attributes:
        module: The model, holding the prior.
        rates: The inner rate of each adapted parameter, by its name in ``named_parameters()``.
            A rate is a number, or a tensor that broadcasts to the parameter and may be learned.
        later: The rates of the second step, the third and so on, where they differ. The last hold
            from there on.
        first_order: Treat the inner gradients as constants.
        start: ``start(model, x, y)`` returns, by name, the adapted parameters that begin at a
            function of one task's support set instead of the prior, such as its class means.
            They may differ from the prior in shape.
        optimizer: Turns gradients into the directions of the steps, which are otherwise the same.
        penalty: Adds ``penalty / 2 * |w - prior|^2`` to the inner loss.
        cg_steps: Above zero, the meta-gradient is that of the inner loss's minimum, found in at
            most this many iterations, and does not pass through the steps.
    """

    module: nn.Module
    rates: Mapping[str, Rate]
    first_order: bool = False
    start: Callable[[Any, Any, Tensor], Mapping[str, Tensor]] | None = None
    later: Sequence[Mapping[str, Rate]] = ()
    optimizer: InnerOptimizer | None = None
    penalty: float = 0.0
    cg_steps: int = 0

    @property
    def schedule(self) -> list[dict[str, Rate]]:
        return [dict(rates) for rates in (self.rates, *self.later)]

    @property
    def is_plain(self) -> bool:
        """Whether each step is the rate times the gradient of the user's loss."""
        return self.optimizer is None and not self.penalty

    @property
    def is_solved(self) -> bool:
        """Whether `start` gives the final weights, so that steps would be wasted."""
        rates = (rate for rates in self.schedule for rate in rates.values())
        return self.start is not None and not any(isinstance(r, Tensor) or r for r in rates)

    def limited(self, order: Order) -> Order:
        """Return the order that this descent gives where the caller asks for one."""
        return min(order, Order.FIRST) if self.first_order else order


def descend(
    weights: Sequence[Tensor], grads: Sequence[Tensor | None], rates: Sequence[Rate]
) -> list[Tensor]:
    """Return ``weight - rate * grad`` for each weight; an unused weight has no gradient."""
    return [
        weight
        if grad is None
        else torch.addcmul(weight, rate, grad, value=-1)
        if isinstance(rate, Tensor)
        else torch.add(weight, grad, alpha=-rate)
        for weight, grad, rate in zip(weights, grads, rates, strict=True)
    ]


def at_step(schedule: Sequence[T], step: int) -> T:
    return schedule[min(step, len(schedule) - 1)]


def release(weight: Tensor) -> Tensor:
    """Cut a weight from its history, leaving it ready for the next inner gradient."""
    return weight if weight.is_leaf else weight.detach().requires_grad_()
