"""Simple ways to refine tails. Each is a `Method`: it returns the tails' new vectors.

The slides name their baselines without defining them, so Nonce2vec and Dropout are our readings.
Their Biased walk makes new base vectors; see ``boost`` in `DeepWalk`.
"""

from typing import Annotated, Literal

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from scipy.special import expit

import robustopt as ro
from robustopt_graph import smoothing_matrix
from robustopt_io import as_graph
from robustopt_tail import neighbours
from robustopt_tail.meta_tail2vec.regressor import TailRegressor
from robustopt_tail.problem import Problem

_AT_ONCE = 256


class Additive(ro.Settings):
    """The mean vector of the other nodes within some hops. One hop gives the neighbour mean."""

    hops: Literal[1, 2] = 1

    def __call__(self, problem: Problem, seed: int = 0) -> np.ndarray:
        return self.means(problem, problem.tails)

    def means(self, problem: Problem, nodes: np.ndarray) -> np.ndarray:
        """Return the mean for each of these nodes. A few at a time, since two hops reach far."""
        found = []
        for part in np.split(nodes, range(_AT_ONCE, len(nodes), _AT_ONCE)):
            near = problem.links[part]
            if self.hops == 2:
                own = sp.csr_array((np.ones(len(part)), part, range(len(part) + 1)), near.shape)
                near = ((near + near @ problem.links > 0) > own).astype(np.float32)
            found.append(neighbours.averaging(near) @ problem.x)
        return np.concatenate(found)


class ALaCarte(Additive):
    """The additive vector through a linear map, fitted on the heads (Khodak et al., 2018)."""

    def __call__(self, problem: Problem, seed: int = 0) -> np.ndarray:
        heads = _heads(problem)
        transform = np.linalg.lstsq(self.means(problem, heads), problem.x[heads], rcond=None)[0]
        return super().__call__(problem) @ transform


class PageRank(ro.Settings):
    """Personalised PageRank of the vectors: ``z = a x + (1 - a) D^-1/2 (A + I) D^-1/2 z``.

    It runs on centred vectors, and puts the tails as far from the centre as the heads are.
    Without that, tails collapse onto the centre, and it is far worse than no refinement.

    Attributes:
        restart: The chance of a restart, a.
        sweeps: Iterations.
    """

    restart: Annotated[float, Field(ge=0, le=1)] = 0.15
    sweeps: PositiveInt = 10

    def __call__(self, problem: Problem, seed: int = 0) -> np.ndarray:
        standard, centre, radius = problem.standardised()
        step, z = smoothing_matrix(as_graph(problem.links)), standard.x
        for _ in range(self.sweeps):
            z = self.restart * standard.x + (1 - self.restart) * (step @ z)
        return centre + radius * F.normalize(torch.from_numpy(z[problem.tails])).numpy()


class Nonce2Vec(ro.Settings):
    """Start at the additive vector, then take bold skip-gram steps (Herbelot and Baroni, 2017).

    The base vectors stay frozen, and stand in for the context vectors that a file does not hold.

    Attributes:
        walks: Walks from each tail. Each gives one step.
        window: Nodes in a walk.
        lr: The first step's rate. It falls linearly to nothing.
    """

    walks: PositiveInt = 20
    window: PositiveInt = 3
    lr: PositiveFloat = 0.1

    def __call__(self, problem: Problem, seed: int = 0) -> np.ndarray:
        rng, z = np.random.default_rng(seed), Additive()(problem)
        for walk in range(self.walks):
            here, slope = problem.tails, np.zeros_like(z)
            for _ in range(self.window):
                here = neighbours.step(problem.links, here, rng)
                noise = rng.choice(problem.links.indices, len(z))
                for label, x in (1, problem.x[here]), (0, problem.x[noise]):
                    slope += (label - expit((z * x).sum(1, keepdims=True))) * x
            z += self.lr * (1 - walk / self.walks) * slope / self.window
        return z


class Dropout(ro.Settings):
    """One regressor from the mean of a few neighbours, trained on heads whose links are dropped.

    Attributes:
        steps: Updates, on 64 heads each.
        lr: Adam's rate.
    """

    steps: PositiveInt = 500
    lr: PositiveFloat = 0.001

    def __call__(self, problem: Problem, seed: int = 0) -> np.ndarray:
        rng, x = np.random.default_rng(seed), torch.from_numpy(problem.x)
        with ro.seeded(seed):
            model = TailRegressor().build(None, x.shape[1])
        optimizer = torch.optim.Adam(model.parameters(), self.lr, fused=True)
        for nodes in rng.choice(_heads(problem), (self.steps, 64)):
            count = int(rng.integers(problem.max_degree)) + 1
            kept = neighbours.sample(problem.links, nodes, count, rng)
            optimizer.zero_grad()
            F.mse_loss(model(x[kept].mean(1)), x[nodes]).backward()
            optimizer.step()
        return model(torch.from_numpy(Additive()(problem))).detach().numpy()


def _heads(problem: Problem) -> np.ndarray:
    if not len(problem.heads):
        raise ValueError("This method learns from heads, and there is none. Lower max_degree.")
    return problem.heads
