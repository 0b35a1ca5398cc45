"""The robust adaptation rule of Eq. 6, written once for every learner."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, InstanceOf, NonNegativeFloat, NonNegativeInt, model_validator
from torch import Tensor

from robustopt.adversaries import Adversary, GradientStep, gap, uphill
from robustopt.algorithms.descent import Order
from robustopt.extension.settings import Settings
from robustopt.objectives import Objective
from robustopt.tasks import Inputs

Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Site:
    """Where an adversary acts.

    Attributes:
        input: The position or key of the attacked input, where there are several.
        layer: The name of a layer whose output is attacked instead.
    """

    input: int | str | None = None
    layer: str | None = None

    def read(self, x: Inputs) -> Tensor:
        """Return the attacked input."""
        if self.input is None and not isinstance(x, Tensor):
            raise TypeError(
                f"The model takes a {type(x).__name__} of inputs. Say which one to attack, with "
                "attack_input=<position or key>."
            )
        value = x if isinstance(x, Tensor) else x[self.input]
        if not value.is_floating_point():
            raise TypeError(
                f"Inputs of type {value.dtype} have no gradient. Attack their embedding instead, "
                "with attack_layer=<name of the layer>."
            )
        return value

    def write(self, x: Inputs, value: Tensor) -> Inputs:
        """Return the inputs with the attacked one replaced."""
        if isinstance(x, Tensor):
            return value
        changed: Any = list(x) if isinstance(x, tuple) else copy.copy(x)
        changed[self.input] = value
        return tuple(changed) if isinstance(x, tuple) else changed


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
    """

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

    def samples(self, x: Inputs) -> Tensor:
        """Return the support set at the site, for measuring its distances."""
        with self.scratch_buffers():
            return self.at_site(x)

    def ends(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the weights before and after, for a meta-objective such as Reptile's."""
        return self.prior, self.weights


class Rule(Settings):
    """The settings of `AdversarialAdapter`, and the steps that they define."""

    steps: NonNegativeInt
    test_steps: NonNegativeInt | None
    step_weights: tuple[NonNegativeFloat, ...] | None
    adversary: Any
    adversarial_weight: NonNegativeFloat
    prior_weight: NonNegativeFloat
    inner_radius: NonNegativeFloat
    query_adversary: Any
    query_weight: Annotated[float, Field(ge=0, le=1)]
    site: InstanceOf[Site]

    @property
    def reads_weights(self) -> bool:
        return bool(self.prior_weight or self.inner_radius)

    @model_validator(mode="after")
    def _weighs_each_step(self) -> "Rule":
        if self.step_weights is not None and not len(self.step_weights) == self.steps > 0:
            raise ValueError(f"step_weights needs a weight for each of the {self.steps} step(s)")
        return self

    def steps_at(self, order: Order) -> int:
        return self.steps if self.test_steps is None or order is not Order.NONE else self.test_steps

    def updates(self, order: Order) -> int:
        return self.steps_at(order) * (1 if self.adversary is None else 2)

    def is_multi_step(self, order: Order) -> bool:
        return self.step_weights is not None and order is not Order.NONE

    def adapt(
        self, learner: Learner, x: Inputs, objective: Objective, on_queries: Adversary | None
    ) -> None:
        """Minimise ``L(clean) + mu1 |phi - theta|^2 + mu2 L(attacked)`` on the support set.

        Args:
            learner: What adapts.
            x: The support inputs.
            objective: The loss on them.
            on_queries: The adversary that will attack the queries afterwards.
        """
        learner.start(x, objective.y)
        if GradientStep in (type(self.adversary), type(on_queries)):
            learner.gap = gap(_flat(learner.samples(x).detach(), learner), objective.mask)
        for _ in range(0 if learner.is_solved else self.steps_at(learner.order)):
            self._update(learner, x, objective, 1.0, self.prior_weight)
            if self.adversary is not None:
                with learner.scratch_buffers():
                    shifted = attacked(self.adversary, learner, x, objective)
                    self._update(learner, shifted, objective, self.adversarial_weight, 0.0)
            learner.step += 1
            if self.is_multi_step(learner.order):
                learner.trail = *learner.trail, learner.saved()

    def query_loss(self, learner: Learner, x: Inputs, objective: Objective) -> tuple[Tensor, Any]:
        """Return each task's outer loss, and the adapted model's outputs on the clean queries."""
        if self.step_weights is None or not learner.trail:
            return self._mixed_loss(learner, x, objective)
        total: Any = 0
        *earlier, last = zip(self.step_weights, learner.trail[-self.steps :], strict=True)
        for weight, saved in [*(pair for pair in earlier if pair[0]), last]:
            learner.restore(saved)
            loss, outputs = self._mixed_loss(learner, x, objective)
            total = total + weight * loss
        return total, outputs

    def _mixed_loss(self, learner: Learner, x: Inputs, objective: Objective) -> tuple[Tensor, Any]:
        """Mix the loss on the queries with that on attacked queries."""
        loss = objective.each(outputs := learner(x))
        if self.query_adversary is None:
            return loss, outputs
        with learner.scratch_buffers():
            shifted = attacked(self.query_adversary, learner, x, objective)
            return torch.lerp(loss, objective.each(learner(shifted)), self.query_weight), outputs

    def _update(
        self, learner: Learner, x: Inputs, objective: Objective, weight: float, prior_weight: float
    ) -> None:
        if not self.reads_weights:
            learner.fit(x, objective, weight)
            return
        loss = objective(learner(x))
        if self.inner_radius:
            loss = self._loss_uphill(learner, x, objective, loss)
        loss = weight * loss
        if prior_weight:
            pairs = zip(learner.weights, learner.prior, strict=True)
            loss = loss + prior_weight * sum((phi - theta).square().sum() for phi, theta in pairs)
        learner.adapt(loss)

    def _loss_uphill(
        self, learner: Learner, x: Inputs, objective: Objective, loss: Tensor
    ) -> Tensor:
        """Return the loss at ``phi + radius * g / |g|``, the lower level of Sharp-MAML."""
        weights = learner.weights
        grads = torch.autograd.grad(
            loss, weights, retain_graph=True, allow_unused=True, materialize_grads=True
        )
        pairs = zip(weights, uphill(grads, learner.task_axes), strict=True)
        learner.weights = [weight.add(way, alpha=self.inner_radius) for weight, way in pairs]
        try:
            with learner.scratch_buffers():
                return objective(learner(x))
        finally:
            learner.weights = weights


def attacked(adversary: Adversary, learner: Learner, x: Inputs, objective: Objective) -> Inputs:
    """Return the inputs of the attacked pass. The shift is a constant to the meta-gradient."""
    clean = learner.at_site(x).detach()
    if isinstance(adversary, GradientStep):
        adversary, objective = partial(adversary, gap=learner.gap), objective.unsaturated()

    def gradient(flat: Tensor) -> Tensor:
        return learner.site_gradient(x, flat.reshape_as(clean), objective).reshape_as(flat)

    with torch.no_grad():
        if clean.ndim == learner.task_axes + 2:
            shift = adversary(partial(learner.site_gradient, x, objective=objective), clean)
        else:
            shift = adversary(gradient, _flat(clean, learner)).reshape_as(clean)
    return learner.altered(x, lambda value: value + shift)


def _flat(samples: Tensor, learner: Learner) -> Tensor:
    return samples.reshape(*samples.shape[: learner.task_axes + 1], -1)
