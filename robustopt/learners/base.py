"""What the adaptation rule needs from a learner."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from robustopt.algorithms.descent import Order, Rate, descend, release
from robustopt.objectives import Objective
from robustopt.tasks import Inputs


class Learner(ABC):
    """A model that is adapting to one task, or to a batch of them.

    Attributes:
        task_axes: 1 where weights and inputs start with an axis of tasks, otherwise 0.
        order: How much of the adaptation the meta-gradient sees.
        weights: The adapted weights, phi.
        prior: The weights before adaptation, theta.
    """

    task_axes: int
    order: Order
    weights: list[Tensor]
    prior: list[Tensor]

    @abstractmethod
    def __call__(self, x: Inputs) -> Tensor:
        """Run the model with the current weights."""

    @abstractmethod
    def adapt(self, loss: Tensor) -> None:
        """Take one step down a loss that is summed over the tasks."""

    def start(self, x: Inputs, y: Tensor) -> None:  # noqa: B027
        """Set the weights that begin at a function of the support set, if there are any."""

    def fit(self, x: Inputs, objective: Objective, weight: float) -> None:
        """Take one step down ``weight * objective(self(x))``."""
        loss = objective(self(x))
        self.adapt(loss if weight == 1 else weight * loss)

    def input_gradient(self, x: Tensor, objective: Objective) -> Tensor:
        """Return the gradient of each sample's own loss, as a constant."""
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(objective.total(self(x)), x)[0]

    def scratch_buffers(self) -> AbstractContextManager[None]:
        """Keep the passes inside the block out of the model's buffers."""
        return nullcontext()


class DescentLearner(Learner):
    """A learner that follows a `Descent`.

    Attributes:
        rates: The inner rate of each weight.
        originals: The user's parameters behind the weights, by name.
    """

    rates: Sequence[Rate]
    originals: dict[str, Tensor]

    def adapt(self, loss: Tensor) -> None:
        weights, second_order = self.weights, self.order is Order.SECOND
        slopes = torch.autograd.grad(
            loss,
            weights,
            create_graph=second_order,
            retain_graph=second_order or bool(self.originals),
            allow_unused=True,
        )
        if self.originals:
            self._check_unused(loss, slopes)
        stepped = descend(weights, slopes, self.rates)
        self.weights = [release(w) for w in stepped] if self.order is Order.NONE else stepped

    def _begin_at(self, names: Sequence[str], values: Mapping[str, Tensor]) -> None:
        if unknown := values.keys() - set(names):
            raise ValueError(f"start returned {sorted(unknown)}, but only {names} are adapted.")
        weights = [values.get(name, w) for name, w in zip(names, self.weights, strict=True)]
        self.weights = self.prior = [
            w if w.requires_grad and self.order is not Order.NONE else w.detach().requires_grad_()
            for w in weights
        ]

    def _check_unused(self, loss: Tensor, slopes: Sequence[Tensor | None]) -> None:
        """Make sure, once, that weights without a slope are unused rather than bypassed."""
        originals, self.originals = self.originals, {}
        idle = {n: w for (n, w), s in zip(originals.items(), slopes, strict=True) if s is None}
        if not idle:
            return
        used = torch.autograd.grad(loss, list(idle.values()), retain_graph=True, allow_unused=True)
        if bypassed := [name for name, slope in zip(idle, used, strict=True) if slope is not None]:
            raise RuntimeError(
                f"The model reaches {bypassed} through a closure or a plain list, so a copy of it "
                "cannot adapt them. Call those layers as attributes of the module."
            )
