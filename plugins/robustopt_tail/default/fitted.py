"""The default method: its settings, and what it has learned from one graph."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

import robustopt as ro
from robustopt_tail import neighbours
from robustopt_tail.default import ranking, training
from robustopt_tail.default.context import Context, spreading
from robustopt_tail.default.restoration import restoration
from robustopt_tail.problem import Problem

Objective = Literal["classification", "links"]

_OWN = 0.3
"""The weight of a tail's own direction, beside 1 for what its neighbours say."""

_AT_ONCE = 2**18
"""Tasks times width in one batch of predictions."""


class MetaPooling(ro.Settings):
    """The default method: meta-learned attention over each tail's smoothed neighbours.

    Attributes:
        objective: ``"links"`` goes on to turn each tail's vector towards its likely links.
        steps: Meta-updates. With 0 the regressor stays at the smoothing that it starts from.
        adapt: Adapt the regressor to each node's neighbours before it predicts.
        reach: A tail's distance from the heads' centre, relative to the heads' own. Nearer, a
            classifier falls back on the commonest class; farther, it chases rare ones. By default
            it is 0.7 where smoothing keeps most of a vector's length, and up to 1.25 elsewhere.
    """

    objective: Objective = "classification"
    steps: NonNegativeInt = 100
    adapt: bool = True
    reach: PositiveFloat | None = None

    def __call__(self, problem: Problem, seed: int = 0) -> np.ndarray:
        return self.fit(problem, seed)[1]

    def fit(self, problem: Problem, seed: int) -> tuple["Fitted", np.ndarray]:
        """Return what is needed to place a newcomer, and the tails' new vectors."""
        rng = np.random.default_rng(seed)
        standard, centre, radius = problem.standardised()
        length = float(np.hypot(np.linalg.norm(centre), radius))
        context = Context.of(standard, rng)
        # A head's own vector would reward memorising it; its surroundings carry its class.
        targets = neighbours.product(spreading(problem), context.views[:-1, 1].numpy())
        with ro.seeded(seed), torch.inference_mode(False), torch.enable_grad():
            learner = training.new_learner(self.adapt)
            training.train(learner, standard, targets, self.steps, rng)
        sharpen = restoration(targets[problem.heads], standard.x[problem.heads])
        kept = float(np.linalg.norm(targets, axis=1).mean())
        reach = self.reach or max(0.6 / max(kept, 0.48), 0.7)
        fitted = Fitted(learner, context, sharpen, centre, reach * radius, length)

        # A head that came without a vector has too many neighbours to pool them all.
        rows = neighbours.sample(problem.links, problem.tails, problem.max_degree, rng)
        tails = fitted.pool(rows, context.views[problem.tails, 0])
        if self.objective == "classification":
            return fitted, tails
        start = replace(problem, x=problem.with_tails(tails) / np.float32(length or 1))
        unit, ends = ranking.rank_tails(start, rng)
        return replace(fitted, unit=unit, ends=ends), length * unit[problem.tails].numpy()


@dataclass(frozen=True, eq=False)
class Fitted:
    """What `MetaPooling` has learned.

    Attributes:
        learner: The prior.
        context: What it reads of each node.
        sharpen: The `restoration` of what it predicts.
        centre: The mean of the heads' vectors.
        radius: How far from it a tail is put for classification.
        length: The heads' typical length, which a tail is given for links.
        unit: For links, the direction of each node.
        ends: For links, the expected end of a walk through each node.
    """

    learner: ro.MAML
    context: Context
    sharpen: Tensor
    centre: np.ndarray
    radius: float
    length: float
    unit: Tensor | None = None
    ends: Tensor | None = None

    def pool(self, rows: np.ndarray, own: Tensor | None = None) -> np.ndarray:
        """Return a vector for each row of neighbours, by the regressor adapted to that row.

        Args:
            rows: ``[nodes, neighbours]``.
            own: The nodes' own centred vectors, if they have any.
        """
        adapter, size = training.adapter(self.learner), _AT_ONCE // len(self.centre)
        pooled = self.sharpen.new_empty(len(rows), len(self.centre))
        for start in range(0, len(rows), size):
            tasks = self.context.tasks(rows[start : start + size])
            pooled[start : start + size] = adapter.predict(tasks)[:, 0]
        found = F.normalize(pooled @ self.sharpen)
        if own is not None:
            found = F.normalize(found + _OWN * F.normalize(own))
        return self.centre + self.radius * found.numpy()

    def place(self, row: np.ndarray) -> np.ndarray:
        """Return the vector of a newcomer with these neighbours."""
        vector = self.pool(row[None])
        if self.unit is None or self.ends is None:
            return vector[0]
        start = F.normalize(torch.from_numpy(vector)).float()
        pull, nowhere = self.ends[row].mean(0), torch.tensor([neighbours.NONE])
        turned = ranking.ascend(
            start, lambda *_: pull, self.unit, nowhere, np.random.default_rng(0)
        )
        return self.length * turned[0].numpy()

    def arrays(self) -> dict[str, np.ndarray]:
        """Return everything as named arrays."""
        found = {**vars(self), **vars(self.context)}
        del found["learner"], found["context"]
        found |= {f"learner.{name}": value for name, value in self.learner.state_dict().items()}
        return {name: np.asarray(value) for name, value in found.items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Fitted":
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        with ro.seeded(0):
            learner = training.new_learner(adapt="learner.lr" in arrays)
        learner.load_state_dict({name: tensors[f"learner.{name}"] for name in learner.state_dict()})
        context = Context(tensors["views"], tensors["traits"], tensors["near"])
        sizes = arrays["centre"], arrays["radius"].item(), arrays["length"].item()
        return cls(
            learner, context, tensors["sharpen"], *sizes, *map(tensors.get, ("unit", "ends"))
        )
