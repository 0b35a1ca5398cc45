"""What the adaptation rule asks of a model that is adapting. The learners provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.autograd import reach
from robustopt._torch.trees import tensors
from robustopt.algorithms.descent import Descent, Order
from robustopt.algorithms.segments import checkpointed
from robustopt.objectives import Objective
from robustopt.tasks import Inputs

Change = Callable[[Tensor], Tensor]


class Learner(ABC):
    """A model that is adapting to one task, or to a batch of them.

    Attributes:
        task_axes: 1 where weights and inputs start with an axis of tasks, otherwise 0.
        order: How much of the adaptation the meta-gradient sees.
        weights: The adapted weights, phi.
        prior: The weights before adaptation, theta.
        gap: How far apart the support samples lie at the attacked site, once that is known.
        step: The number of the next step, from 0.
        is_solved: Whether `start` gives the final weights.
        trail: What was `saved` after each step, if the outer loss needs it.
        descent: Its inner update, unless it adapts by code of its own.
        moments: The state of the inner optimizer, which has made `updates` updates.
        segment: Above zero, steps are checkpointed in segments of this length.
        kernels: Returns the context that its passes need.
    """

    descent: Descent | None = None
    moments: Sequence[Tensor] = ()
    updates = segment = 0
    kernels: Callable[[], AbstractContextManager[None]] = nullcontext
    gap: Tensor | None = None
    step = 0
    is_solved = False
    trail: Sequence[Any] = ()
    task_axes: int
    order: Order
    weights: list[Tensor]
    prior: list[Tensor]

    @abstractmethod
    def __call__(self, x: Inputs) -> Any:
        """Run the model with the current weights."""

    @abstractmethod
    def adapt(self, loss: Tensor) -> None:
        """Take one step down a loss that is summed over the tasks."""

    @abstractmethod
    def at_site(self, x: Inputs) -> Tensor:
        """Return what an adversary may move: an input, or the output of a layer."""

    @abstractmethod
    def altered(self, x: Inputs, change: Change) -> Inputs:
        """Return inputs on which the model runs with a change at that site."""

    @abstractmethod
    def site_gradient(self, x: Inputs, value: Tensor, objective: Objective) -> Tensor:
        """Return the gradient of each sample's own loss, with this value at the site."""

    @abstractmethod
    def scratch_buffers(self) -> AbstractContextManager[None]:
        """Keep the passes inside the block out of the model's buffers."""

    def start(self, x: Inputs, y: Tensor) -> None:  # noqa: B027
        """Set the weights that begin at a function of the support set, if there are any."""

    def fit(self, x: Inputs, objective: Objective, weight: float) -> None:
        """Take one step down ``weight * objective(self(x))``."""
        loss = objective(self(x))
        self.adapt(loss if weight == 1 else weight * loss)

    def saved(self) -> Any:
        """Return what `restore` needs to bring back the weights as they are now."""
        return self.weights

    def restore(self, saved: Any) -> None:
        self.weights = saved

    def samples(self, x: Inputs, objective: Objective) -> tuple[Tensor, Tensor | None]:
        """Return the support set at the site, for measuring its distances, and its mask."""
        with self.scratch_buffers():
            return self.at_site(x), objective.mask

    def ends(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the weights before and after, for a meta-objective such as Reptile's."""
        return self.prior, self.weights

    def directions(self, loss: Tensor, retain_graph: bool) -> Sequence[Tensor | None]:
        """Return what the weights step against: their gradients, through any inner optimizer."""
        weights, tracked = self.weights, self.order is Order.SECOND
        grads = torch.autograd.grad(
            loss, weights, None, retain_graph or tracked, tracked, True, True
        )
        if self.descent is None or self.descent.optimizer is None:
            return grads
        self.updates += 1
        state = self.moments, self.updates, self.task_axes
        ways, self.moments = self.descent.optimizer(weights, grads, *state, tracked)
        return ways

    def unpacked(self) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], None]]:
        """Return the weights as plain tensors, with a function that takes on others like them."""
        return self.weights, lambda weights: setattr(self, "weights", list(weights))

    def repeat(self, step: Callable[[], None], count: int) -> None:
        """Take so many steps, in checkpointed segments if `segment` says so."""
        for _ in range(min(count, 1) if self.segment else count):
            step()
        if self.segment and self.descent is not None:
            read = [*self.unpacked()[0], *tensors(self.descent.schedule)]
            leaves = {**reach(read), **{t: None for t in read if t.is_leaf and t.requires_grad}}
            for start in range(1, count, self.segment):
                self._in_a_segment(step, min(self.segment, count - start), list(leaves))

    def _in_a_segment(self, step: Callable[[], None], count: int, leaves: list[Tensor]) -> None:
        (weights, take), counters = self.unpacked(), (self.step, self.updates)

        def take_all(state: Sequence[Tensor]) -> None:
            take(state[:size])
            self.moments = state[size:]

        def advance(state: Sequence[Tensor], tracked: bool) -> list[Tensor]:
            take_all(state)
            (self.step, self.updates), self.order = (
                counters,
                Order.SECOND if tracked else Order.NONE,
            )
            with self.kernels(), self.scratch_buffers() if tracked else nullcontext():
                for _ in range(count):
                    step()
            after, self.order = [*self.unpacked()[0], *self.moments], Order.SECOND
            take_all([tensor.detach() for tensor in after])  # This lets go of the graph.
            return after

        size = len(weights)
        take_all(checkpointed(advance, [*weights, *self.moments], leaves))
