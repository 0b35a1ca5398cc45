"""Meta-trains the pooling regressor on simulated tails."""

import logging

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

import robustopt as ro
from robustopt_tail.default.pooling import Pooling
from robustopt_tail.default.simulation import simulate
from robustopt_tail.problem import Problem

log = logging.getLogger(__name__)

_FEWEST_HEADS, _BATCH, _RATE = 50, 32, 0.02


def new_learner(adapt: bool = True) -> ro.MAML:
    """Return the untrained prior. It adapts its last layer, at a rate that is learned too."""
    rate = torch.nn.Parameter(torch.tensor(0.1)) if adapt else 0.0
    return ro.MAML(Pooling(), rate, adapted=["head"]).float()


def adapter(learner: ro.MAML) -> ro.AdversarialAdapter:
    return ro.AdversarialAdapter(learner, _squared_distance, adversary=None)


def train(
    learner: ro.MAML, problem: Problem, targets: np.ndarray, steps: int, rng: Generator
) -> None:
    """Leave the learner at the step, 0 included, that does best on held-out heads."""
    if not steps:
        return
    if len(problem.heads) < _FEWEST_HEADS:
        message = "%d head(s) are too few to meta-train on, so the tails are only smoothed."
        log.warning(message, len(problem.heads))
        return
    tasks, owners = simulate(problem, targets, rng)
    held = np.isin(owners, problem.divided_heads(rng)[1])
    if held.all() or not held.any():
        log.warning("The simulated tails are too few to divide, so the tails are only smoothed.")
        return
    validation, pool = tasks[torch.from_numpy(held)], np.flatnonzero(~held)
    wrapped = adapter(learner)
    ro.meta_train(
        wrapped,
        ro.SharpnessMetaOptimizer(torch.optim.Adam(learner.parameters(), _RATE), probability=0),
        lambda _: tasks[torch.from_numpy(rng.choice(pool, _BATCH))],
        steps=steps,
        validate=lambda: [
            -_squared_distance(wrapped.predict(validation), validation.query_y).item()
        ],
    )


def _squared_distance(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets).square().sum(-1).mean()
