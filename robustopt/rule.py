"""The robust adaptation rule of Eq. 6, written once for every learner."""

from typing import Annotated, Any

import torch
from pydantic import Field, InstanceOf, NonNegativeFloat, NonNegativeInt
from torch import Tensor

from robustopt.attack import Site
from robustopt.extension.settings import Settings
from robustopt.learners.base import Learner
from robustopt.objectives import Objective
from robustopt.tasks import Inputs


class Rule(Settings):
    """The settings of `AdversarialAdapter`, and the steps that they define."""

    steps: NonNegativeInt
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

    @property
    def updates(self) -> int:
        return self.steps * (1 if self.adversary is None else 2)

    def adapt(self, learner: Learner, x: Inputs, objective: Objective) -> None:
        """Minimise ``L(clean) + mu1 |phi - theta|^2 + mu2 L(attacked)`` on the support set."""
        learner.start(x, objective.y)
        for _ in range(self.steps):
            self._update(learner, x, objective, 1.0, self.prior_weight)
            if self.adversary is not None:
                with (
                    learner.scratch_buffers(),
                    self.site.attacked(self.adversary, learner, x, objective) as attacked,
                ):
                    self._update(learner, attacked, objective, self.adversarial_weight, 0.0)

    def query_loss(self, learner: Learner, x: Inputs, objective: Objective) -> Tensor:
        """Return the outer loss: that of the queries, mixed with that of attacked queries."""
        loss = objective(learner(x))
        if self.query_adversary is None:
            return loss
        with (
            learner.scratch_buffers(),
            self.site.attacked(self.query_adversary, learner, x, objective) as attacked,
        ):
            return torch.lerp(loss, objective(learner(attacked)), self.query_weight)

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
        weights, tasks = learner.weights, slice(learner.task_axes)
        slopes = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
        flat = [slope.reshape(*slope.shape[tasks], -1) for slope in slopes]
        length = torch.cat(flat, dim=-1).norm(dim=-1, keepdim=True)
        length = length.clamp_min(torch.finfo(length.dtype).tiny)
        learner.weights = [
            weight + self.inner_radius * (slope / length).view_as(weight)
            for weight, slope in zip(weights, flat, strict=True)
        ]
        try:
            with learner.scratch_buffers():
                return objective(learner(x))
        finally:
            learner.weights = weights
