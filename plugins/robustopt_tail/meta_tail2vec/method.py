"""Trains the regressor on the heads' tasks, and adapts it to each tail."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat

import robustopt as ro
from robustopt_tail.meta_tail2vec.regressor import TailRegressor
from robustopt_tail.meta_tail2vec.tasks import LocalityTasks
from robustopt_tail.problem import Problem

_AT_ONCE, _FURTHER_RATES = 32, 6


class MetaTail2Vec(ro.Settings):
    """meta-tail2vec (Liu et al., 2020), with the authors' settings but for the inner rate.

    Attributes:
        regressor: The model.
        sampler: The tasks. Which nodes are heads is the problem's choice, not the sampler's.
        inner_lr: The rate of adaptation, alpha. By default held-out heads choose it, since the
            authors' 0.01 barely moves a prediction.
        adaptation: Keywords of `AdversarialAdapter`, over five steps with no adversary.
        sharpness: Keywords of `SharpnessMetaOptimizer`, over ordinary updates with no average.
            With ``{"probability": None, "average": True}`` it steers itself by held-out heads.
        training: The schedule. The step that does best on held-out heads is kept.
        adapts: When the regressor adapts to a support set: ``"always"`` is MAML, ``"at test"``
            is Fine-tune and ``"never"`` is Global.
    """

    regressor: TailRegressor = TailRegressor()
    sampler: LocalityTasks = LocalityTasks()
    inner_lr: NonNegativeFloat | None = None
    adaptation: dict[str, Any] = {}  # noqa: RUF012
    sharpness: dict[str, Any] = {}  # noqa: RUF012
    training: ro.Training = ro.Training(
        steps=5000, tasks=4, lr=0.001, validate_every=250, validation_tasks=128
    )
    adapts: Literal["always", "at test", "never"] = "always"

    def ablations(self) -> dict[str, "MetaTail2Vec"]:
        """Return the three variants of the slides' ablation study."""
        return {
            "Global": self.replace(adapts="never"),
            "Fine-tune": self.replace(adapts="at test"),
            "Rand-supp": self.replace(sampler=self.sampler.replace(random_support=True)),
        }

    def tuned(
        self,
        problem: Problem,
        seed: int = 0,
        *,
        rates: Sequence[float] = (0.5, 2.0, 8.0),
        steps: int = 250,
    ) -> "MetaTail2Vec":
        """Return a copy with the inner rate that held-out heads prefer after a short training.

        While the best rate is the largest or the smallest tried, one four times as far is added.
        """
        training = self.training.replace(steps=min(steps, self.training.steps))
        short = self.replace(training=training)

        def loss(rate: float) -> float:
            try:
                rng = np.random.default_rng(seed)
                found = short.replace(inner_lr=rate)._trained(problem, seed, rng)[1]
            except FloatingPointError:
                return np.inf
            return np.inf if np.isnan(found) else found

        losses = pd.Series({rate: loss(rate) for rate in rates})
        for _ in range(_FURTHER_RATES):
            best, tried = losses.idxmin(), losses.index
            if best == 0 or tried.min() < best < tried.max():
                break
            further = 4 * best if best == tried.max() and losses[best] < np.inf else best / 4
            losses[further] = loss(further)
        return self.replace(inner_lr=float(losses.idxmin()))

    def __call__(self, problem: Problem, seed: int = 0) -> np.ndarray:
        if self.inner_lr is None and self.adapts != "never":
            rate = self.tuned(problem, seed).inner_lr or 0.0
            try:
                return self.replace(inner_lr=rate)(problem, seed)
            except FloatingPointError:  # The best rate of a short run lies near the largest stable.
                return self.replace(inner_lr=rate / 4)(problem, seed)
        rng = np.random.default_rng(seed)
        adapter = self._adapter(self._trained(problem, seed, rng)[0], self.adapts != "never")
        parts = np.split(problem.tails, range(_AT_ONCE, len(problem.tails), _AT_ONCE))
        with ro.seeded(seed), torch.enable_grad():
            found = [adapter.predict(self.sampler.tasks(problem, part, rng)) for part in parts]
        return torch.cat(found)[:, 0].numpy()

    def _trained(
        self, problem: Problem, seed: int, rng: np.random.Generator
    ) -> tuple[ro.MAML, float]:
        """Return the trained prior, and its loss on held-out heads."""
        with ro.seeded(seed), torch.enable_grad():
            model = self.regressor.build(None, problem.x.shape[1]).float()
            learner = ro.MAML(model, self.inner_lr or 0.0)
            adapter = self._adapter(learner, self.adapts == "always")
            return learner, self._train(adapter, problem, seed, rng)

    def _adapter(self, learner: ro.MAML, adapts: bool) -> ro.AdversarialAdapter:
        settings: dict[str, Any] = {"steps": 5, "adversary": None, **self.adaptation}
        if not adapts:
            settings["steps"] = 0
        return ro.AdversarialAdapter(learner, F.mse_loss, **settings)

    def _train(
        self, adapter: ro.AdversarialAdapter, problem: Problem, seed: int, rng: np.random.Generator
    ) -> float:
        plan, (rest, held) = self.training, self.sampler.divide(problem, rng)
        validation = self.sampler.draw(problem, held, plan.validation_tasks, rng)
        adam = torch.optim.Adam(adapter.parameters(), plan.lr, fused=True)
        sharpness = {"probability": 0, "average": False, "seed": seed, **self.sharpness}

        tested = self._adapter(adapter.learner, self.adapts != "never")

        def loss() -> float:
            return F.mse_loss(tested.predict(validation), validation.query_y).item()

        def held_out(_: int) -> ro.Tasks:
            return self.sampler.draw(problem, held, plan.tasks, rng)

        ro.meta_train(
            adapter,
            ro.SharpnessMetaOptimizer(adam, **sharpness),
            lambda _: self.sampler.draw(problem, rest, plan.tasks, rng),
            steps=plan.steps,
            held_out=held_out if sharpness["probability"] is None else None,
            validate=lambda: [-loss()],
            validate_every=plan.validate_every,
        )
        return loss()
