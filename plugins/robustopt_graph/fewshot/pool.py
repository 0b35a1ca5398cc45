"""Weighs the experts by a meta-learned prior, and by how they did on held-out examples."""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import robustopt as ro
from robustopt_graph.fewshot.panel import EXPERTS, TRAITS

_SCALES = 0, 0.25, 0.5, 1, 2
_NEWTON_STEPS = 5
_DOUBT = 3.0
"""Outside meta-training, the log-odds of ``s = 0`` rise by this times ``1 - 1 / shots +
max(log(shots / 5), 0)``: false certainty about noise costs a user more than the likelihood says."""


class Pool(ro.SolvedHead):
    """``p(class) = softmax(scores w)``, with the weights ``w`` solved for each task.

    With ``t`` the traits of the graph and the task, and ``L`` the likelihood of held-out examples::

        m = softplus(mean t) + shift
        s = sum_k s_k q_k,   q = softmax(scales t + log L(s_k m)),   s_k = 0, 1/4, 1/2, 1, 2
        w = argmax log L(w) - |(w - s m) / d|^2 / 2,   d = (s + 1/5) exp(deviation t)

    So the examples first say whether the experts are to be believed at all, and then which. With
    one example a class the prior decides alone, and with thousands it hardly matters. The matrices
    ``mean``, ``scales`` and ``deviation`` are meta-learned; untrained, all experts weigh alike.
    The shift is what `rehearse` learns from this graph's known classes.

    A sample is three tensors: ``scores [classes, experts]``; ``offsets [classes]``, which are
    added to the logits and mask the classes that pad a batch; and ``traits``.
    """

    def __init__(self) -> None:
        super().__init__(nn.Identity())
        self.head = nn.Parameter(torch.zeros(len(EXPERTS), dtype=torch.float32))
        self.mean = nn.Parameter(_constant([-2.0] * (len(EXPERTS) - 2) + [0.5, 0.5]))
        self.deviation = nn.Parameter(_constant([-2.0] * (len(EXPERTS) - 2) + [-1.0, -1.0]))
        self.scales = nn.Parameter(_constant([0.0] * len(_SCALES)))

    @classmethod
    def of(cls, prior: Mapping[str, Any]) -> "Pool":
        """Return the pool with the matrices that `prior` gave."""
        pool = cls().requires_grad_(False)
        pool.load_state_dict({"head": pool.head} | {k: torch.tensor(v) for k, v in prior.items()})
        return pool

    def prior(self) -> dict[str, Any]:
        """Return the meta-learned matrices as lists."""
        found = self.named_parameters()
        return {k: v.detach().double().round(decimals=3).tolist() for k, v in found if k != "head"}

    def forward(self, scores: Tensor, offsets: Tensor, traits: Tensor) -> Tensor:
        return scores @ self.head + offsets

    def embed(self, x: Any) -> Any:
        return x

    def solve(self, z: Any, y: Tensor) -> Tensor:
        scores, offsets, traits = z
        return self.weights(scores, y, traits[0], offsets, doubt=0)

    def weights(
        self,
        scores: Tensor,
        y: Tensor,
        traits: Tensor,
        offsets: Tensor | float = 0,
        shift: Tensor | float = 0,
        doubt: float = _DOUBT,
    ) -> Tensor:
        """Return ``w``, given held-out examples' scores and classes. Rows of zeros say nothing."""
        truth = (y[:, None] == torch.arange(scores.shape[1])).to(scores.dtype)

        def likelihood(logits: Tensor) -> Tensor:
            return ((logits + offsets).log_softmax(-1) * truth).sum((-2, -1))

        traits = _crossed(traits)
        mean, scales = F.softplus(self.mean @ traits) + shift, traits.new_tensor(_SCALES)
        evidence = likelihood(scales[:, None, None] * (scores @ mean))
        lone = traits[TRAITS.index("1/shots")]
        noise = doubt * (1 - lone - (5 * lone).clamp(1e-3, 1).log()) * (scales == 0)
        scale = (self.scales @ traits + noise + evidence).softmax(0) @ scales
        deviation = (scale + 0.2) * (self.deviation @ traits).exp()
        # In these units the prior is a standard normal around zero.
        base, x, u = scale * (scores @ mean), scores * deviation, torch.zeros_like(mean)
        lengths = traits.new_tensor([1, 0.3, 0.05])[:, None]
        for _ in range(_NEWTON_STEPS if len(y) > 1 else 0):
            chances = (base + x @ u + offsets).softmax(-1)[..., None]
            away = x - (chances * x).sum(1, keepdim=True)
            curvature = (chances * away).flatten(0, 1).T @ away.flatten(0, 1) + torch.eye(len(u))
            slope = (truth[..., None] * away).sum((0, 1)) - u
            tried = u + lengths * torch.linalg.solve(curvature, slope)
            gains = likelihood(base + (x @ tried.T).movedim(-1, 0)) - tried.square().sum(1) / 2
            u = (torch.arange(len(tried)) == gains.argmax()).to(u.dtype) @ tried
        return scale * mean + deviation * u


@cache
def shipped() -> dict[str, Any]:
    """Return the prior that ``benchmarks/pool_prior.py`` made."""
    return dict(json.loads(files(__package__).joinpath("pool.json").read_text()))


def _crossed(traits: Tensor) -> Tensor:
    """Add products, so that a trait may mean one thing for words and another for a few columns."""
    _, featured, narrow, linked, sparse, lone, *_ = traits
    wide = featured - narrow
    products = wide * lone, wide * sparse, wide * linked, linked * lone, narrow * linked
    return torch.cat([traits, torch.stack([wide, *products])])


def _constant(values: list[float]) -> Tensor:
    columns = len(_crossed(torch.zeros(len(TRAITS))))
    return F.pad(torch.tensor(values, dtype=torch.float32)[:, None], (0, columns - 1))
