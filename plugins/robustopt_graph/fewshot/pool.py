"""Weighs the experts by a meta-learned prior, and by how they did on held-out examples."""

import json
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.resources import files
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import robustopt as ro
from robustopt_graph.fewshot.panel import EXPERTS, TRAITS
from robustopt_graph.fewshot.spaces import REFERENCES

_LOPSIDED = [
    {"size": -1.5, "scarcity": -1.5, "ridge on own": 0.0, "ridge on neighbours": -1.0},
    {"size": -1.5, "scarcity": -1.5, "spreading": 0.3, "votes": -2.0},
]
"""The logits of the weights of the experts that count on such a graph."""
_SCALES = 0, 0.25, 0.5, 1, 2
_NEWTON_STEPS = 5
_LEAST_TRUST = 0.01
_DOUBT = 4.0
"""In `Pool.decide`, the log-odds of ``s = 0`` rise by this times ``1 - 1 / shots``, since false
certainty about noise costs a user more than the likelihood says."""


class Pool(ro.SolvedHead):
    """``p(class) = softmax(scores w + b)``, with the weights ``w`` solved for each task.

    With ``t`` the traits of the graph and the task, and ``L`` the likelihood of held-out examples::

        m_h = softplus(mean_h t), for each kind of graph h
        q   = softmax over h and k of (scales_h t + log L(s_k m_h)),   s_k = 0, 1/4, 1/2, 1, 2
        m   = sum q s_k m_h,   s = sum q s_k
        w   = argmax log L(w) - |(w - m) / d|^2 / 2,   d = (s + 1/5) exp(deviation t)

    So the examples first say which kind this is and how far to believe any expert. With one
    example a class the prior decides alone, and with thousands it hardly matters. A new pool knows
    one kind, whose matrices are meta-learned. `with_lopsided_graphs` adds two more.
    `sizes` gives ``b``.

    A sample is four tensors: ``scores [classes, experts]``; ``offsets [classes]``, which are
    added to the logits and mask the classes that pad a batch; ``traits``; and `Panel.crowd`.
    """

    def __init__(self) -> None:
        super().__init__(nn.Identity())
        self.head = nn.Parameter(torch.empty(0, dtype=torch.float32))
        self.mean = nn.Parameter(_constant([-2.0] * (len(EXPERTS) - 2) + [0.5, 0.5])[None])
        self.deviation = nn.Parameter(_constant([-2.0] * (len(EXPERTS) - 2) + [-1.0, -1.0]))
        self.scales = nn.Parameter(_constant([0.0] * len(_SCALES))[None])
        self.mixture = nn.Parameter(_constant([1.0, -1.0]))

    @classmethod
    def of(cls, prior: Mapping[str, Any]) -> "Pool":
        """Return the pool with the matrices that `prior` gave."""
        pool = cls().requires_grad_(False)
        for name, values in prior.items():
            setattr(pool, name, nn.Parameter(torch.tensor(values), requires_grad=False))
        return pool

    def prior(self) -> dict[str, Any]:
        """Return the matrices as lists."""
        found = self.named_parameters()
        return {k: v.detach().double().round(decimals=3).tolist() for k, v in found if k != "head"}

    def with_lopsided_graphs(self) -> "Pool":
        """Add the kinds of graph where only the features help, and where only the links do.

        Too few public graphs are of these kinds to learn them, so they are set by hand. Each is
        less likely than the learned kind by ``3 / shots``, in log-odds.
        """
        means = [_constant([kind.get(name, -4.0) for name in EXPERTS]) for kind in _LOPSIDED]
        rarity = 3 * (torch.arange(self.scales.shape[-1]) == TRAITS.index("1/shots"))
        scales = [self.scales[0] - rarity] * len(means)
        found = {"mean": [*self.mean, *means], "scales": [*self.scales, *scales]}
        return Pool.of(self.prior() | {key: torch.stack(v).tolist() for key, v in found.items()})

    def forward(self, scores: Tensor, offsets: Tensor, *_: Tensor) -> Tensor:
        return scores @ self.head[: len(EXPERTS)] + self.head[len(EXPERTS) :] + offsets

    def embed(self, x: Any) -> Any:
        return x

    def solve(self, z: Any, y: Tensor) -> Tensor:
        scores, offsets, traits, crowd = z
        weights = self.weights(scores, y, traits[0], offsets)
        return torch.cat([weights, self.sizes(scores, y, traits[0], weights, crowd[0])])

    def decide(
        self,
        scores: Tensor,
        y: Tensor,
        traits: Tensor,
        crowd: Tensor | None,
        shift: Tensor | float = 0,
    ) -> tuple[Tensor, Tensor]:
        """Return ``w`` and ``b``, both shrunk by the chance that the labels are only noise.

        That lowers the confidence and changes no label. Without a crowd, ``b`` is zero.
        """
        weights, sizes = self.weights(scores, y, traits, shift=shift), torch.zeros(1)
        if crowd is not None:
            sizes = self.sizes(scores, y, traits, weights, crowd)
        likelihood = partial(_likelihood, _members(scores, y), 0)
        noise = self._believed(scores, likelihood, _crossed(traits), shift)[1][:, 0].sum()
        doubt = _DOUBT * (1 - traits[TRAITS.index("1/shots")])
        trust = (1 / (1 + noise * doubt.expm1())).clamp_min(_LEAST_TRUST)
        return trust * weights, trust * sizes

    def weights(
        self,
        scores: Tensor,
        y: Tensor,
        traits: Tensor,
        offsets: Tensor | float = 0,
        shift: Tensor | float = 0,
    ) -> Tensor:
        """Return ``w``, given held-out examples' scores and classes. Rows of zeros say nothing."""
        truth, traits = _members(scores, y), _crossed(traits)
        likelihood = partial(_likelihood, truth, offsets)
        means, beliefs = self._believed(scores, likelihood, traits, shift)
        shares = beliefs @ traits.new_tensor(_SCALES)
        mean, scale = shares @ means, shares.sum()
        deviation = (scale + 0.2) * (self.deviation @ traits).exp()
        # In these units the prior is a standard normal around zero.
        base, x, u = scores @ mean, scores * deviation, torch.zeros_like(mean)
        lengths = traits.new_tensor([1, 0.3, 0.05])[:, None]
        for _ in range(_NEWTON_STEPS if len(y) > 1 else 0):
            chances = (base + x @ u + offsets).softmax(-1)[..., None]
            away = x - (chances * x).sum(1, keepdim=True)
            curvature = (chances * away).flatten(0, 1).T @ away.flatten(0, 1) + torch.eye(len(u))
            slope = (truth[..., None] * away).sum((0, 1)) - u
            tried = u + lengths * torch.linalg.solve(curvature, slope)
            gains = likelihood(base + (x @ tried.T).movedim(-1, 0)) - tried.square().sum(1) / 2
            u = (torch.arange(len(tried)) == gains.argmax()).to(u.dtype) @ tried
        return mean + deviation * u

    def sizes(
        self, scores: Tensor, y: Tensor, traits: Tensor, weights: Tensor, crowd: Tensor
    ) -> Tensor:
        """Return ``b``, which favours a class that is commoner in the graph than in examples.

        The graph's mean scores are those of the classes, mixed by their true shares. With ``M``
        the held-out examples' mean weighted scores by class, ``n`` their numbers and ``p`` their
        shares, ``g`` and ``v`` the graph's mean and total variance, all measured from ``p M``::

            change = (M M^T + diag(exp(mixture_0 t) v / n + v / 50))^-1 M g
            b      = softplus(mixture_1 t) asinh(2 change / (p + 1 / classes))

        It fades where the classes are too many for the nodes that were sampled.
        """
        truth = _members(scores, y)
        counts, spread = truth.sum(0), (crowd[1] * weights.square()).sum()
        seen, shares = counts.sign(), counts / counts.sum().clamp_min(1)
        means = truth.T @ (scores * weights).flatten(1) / counts.clamp_min(1)[:, None]
        centre, classes = shares @ means, seen.sum().clamp_min(1)
        means, away = seen[:, None] * (means - centre), (crowd[0] * weights).flatten() - centre
        penalty, gain = self.mixture @ _crossed(traits)
        gram, ridge = means @ means.T, spread * (penalty.exp() / counts.clamp_min(1) + 0.02)
        ridge = ridge + 1e-4 * means.square().sum(1) + 1e-9
        change = torch.linalg.solve(gram + ridge * torch.eye(len(gram)), means @ away)
        voice = F.softplus(gain) * (spread > 0) * REFERENCES / (REFERENCES + 4 * classes)
        return voice * torch.asinh(2 * change / (shares + 1 / classes))

    def _believed(
        self,
        scores: Tensor,
        likelihood: Callable[[Tensor], Tensor],
        traits: Tensor,
        shift: Tensor | float,
    ) -> tuple[Tensor, Tensor]:
        """Return each ``m_h``, and ``q``."""
        means, scales = F.softplus(self.mean @ traits) + shift, traits.new_tensor(_SCALES)
        logits = scales[:, None, None] * (scores @ means.T).movedim(-1, 0)[:, None]
        odds = self.scales @ traits + likelihood(logits)
        return means, odds.flatten().softmax(0).view_as(odds)


@cache
def shipped() -> dict[str, Any]:
    """Return the prior that ``benchmarks/pool_prior.py`` made."""
    return dict(json.loads(files(__package__).joinpath("pool.json").read_text()))


def _members(scores: Tensor, y: Tensor) -> Tensor:
    """Return the classes one-hot, and zeros for a row of padding."""
    real = scores.abs().sum((1, 2))[:, None] > 0
    return (real & (y[:, None] == torch.arange(scores.shape[1]))).to(scores.dtype)


def _likelihood(truth: Tensor, offsets: Tensor | float, logits: Tensor) -> Tensor:
    return ((logits + offsets).log_softmax(-1) * truth).sum((-2, -1))


def _crossed(traits: Tensor) -> Tensor:
    """Add products, so that a trait may mean one thing for words and another for a few columns."""
    _, featured, narrow, linked, sparse, lone, *_ = traits
    wide = featured - narrow
    products = wide * lone, wide * sparse, wide * linked, linked * lone, narrow * linked
    return torch.cat([traits, torch.stack([wide, *products])])


def _constant(values: list[float]) -> Tensor:
    columns = len(_crossed(torch.zeros(len(TRAITS))))
    return F.pad(torch.tensor(values, dtype=torch.float32)[:, None], (0, columns - 1))
