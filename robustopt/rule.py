"""The robust adaptation rule of Eq. 6, written once for every learner."""

from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, InstanceOf, NonNegativeFloat, NonNegativeInt, model_validator
from torch import Tensor

from robustopt.adversaries import Adversary, GradientStep, NormBall, gap, uphill
from robustopt.algorithms.descent import Order
from robustopt.algorithms.implicit import at_minimum
from robustopt.extension.settings import Settings
from robustopt.learner import Learner
from robustopt.objectives import Objective
from robustopt.site import Site
from robustopt.tasks import Inputs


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
            samples, mask = learner.samples(x, objective)
            learner.gap = gap(_flat(samples.detach(), learner), mask)
        descent, order = learner.descent, learner.order
        pull = self.prior_weight + (descent.penalty / 2 if descent else 0)
        cg_steps = descent.cg_steps if descent and order is Order.SECOND else 0

        def step() -> None:
            self._update(learner, x, objective, 1.0, pull)
            if self.adversary is not None:
                with learner.scratch_buffers():
                    shifted = attacked(self.adversary, learner, x, objective)
                    self._update(learner, shifted, objective, self.adversarial_weight, 0.0)
            learner.step += 1
            if self.is_multi_step(order):
                learner.trail = *learner.trail, learner.saved()

        if cg_steps and self.step_weights is not None:
            raise ValueError("step_weights need a gradient through each step, which IMAML lacks.")
        learner.order = Order.FIRST if cg_steps else order
        learner.repeat(step, 0 if learner.is_solved else self.steps_at(order))
        learner.order = order
        if cg_steps:
            learner.weights = [weight.detach().requires_grad_() for weight in learner.weights]
            with learner.scratch_buffers():
                loss = self._loss(learner, x, objective, 1.0, pull)
                if self.adversary is not None:
                    shifted = attacked(self.adversary, learner, x, objective)
                    loss = loss + self._loss(
                        learner, shifted, objective, self.adversarial_weight, 0
                    )
            learner.weights = at_minimum(loss, learner.weights, cg_steps, learner.task_axes)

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
        if self.reads_weights or not (learner.descent is None or learner.descent.is_plain):
            learner.adapt(self._loss(learner, x, objective, weight, prior_weight))
        else:
            learner.fit(x, objective, weight)

    def _loss(
        self, learner: Learner, x: Inputs, objective: Objective, weight: float, prior_weight: float
    ) -> Tensor:
        loss = objective(learner(x))
        if self.inner_radius:
            loss = self._loss_uphill(learner, x, objective, loss)
        loss = loss if weight == 1 else weight * loss
        if prior_weight:
            pairs = zip(learner.weights, learner.prior, strict=True)
            loss = loss + prior_weight * sum((phi - theta).square().sum() for phi, theta in pairs)
        return loss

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
    elif isinstance(adversary, NormBall):
        adversary = adversary.flattened(clean.shape[learner.task_axes + 1 :])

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
