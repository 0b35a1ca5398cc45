"""What the regressor knows of each node: its vector, a smoothed one, and a few traits."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

import robustopt as ro
from robustopt_tail import neighbours
from robustopt_tail.problem import Problem

HUB_DISCOUNT = 0.25
"""A neighbour's weight falls with this power of its degree, since a hub says little."""

TRAITS = 5

_HEAD_SHARE, _TAIL_SHARE, _SWEEPS = 0.4, 0.02, 8
_SUPPORT = 5


def spreading(problem: Problem) -> sp.csr_array:
    """Return ``W``, which averages over neighbours and discounts the hubs among them."""
    return neighbours.averaging(problem.links, problem.degree.clip(1) ** -HUB_DISCOUNT)


def smoothed(problem: Problem) -> np.ndarray:
    """Iterate ``z = s x + (1 - s) W z``, in which a head keeps a larger share ``s`` than a tail."""
    share = np.where(problem.is_head, _HEAD_SHARE, _TAIL_SHARE).astype(np.float32)[:, None]
    spread, z = spreading(problem), problem.x
    for _ in range(_SWEEPS):
        z = share * problem.x + (1 - share) * neighbours.product(spread, z)
    return z


@dataclass(frozen=True)
class Context:
    """Tables with a row for each node, and a last one that `neighbours.NONE` points to.

    Attributes:
        views: ``[nodes + 1, 2, width]``, the base vector and the smoothed one, both centred.
        traits: ``[nodes + 1, TRAITS]``. The first is 1 for a real node; the second is log degree.
        near: ``[nodes + 1, 5]``, the neighbours that stand for a node when it is in a support set.
    """

    views: Tensor
    traits: Tensor
    near: Tensor

    @classmethod
    def of(cls, problem: Problem, rng: Generator) -> "Context":
        """Describe the nodes of a problem whose vectors are centred and of about unit length."""
        x, z = torch.from_numpy(problem.x), torch.from_numpy(smoothed(problem))
        traits = [
            x.new_ones(len(x)),
            torch.from_numpy(problem.degree).float().clamp(1).log(),
            torch.from_numpy(problem.is_head).float(),
            F.cosine_similarity(x, z),
            z.norm(dim=1),
        ]
        near = neighbours.sample(problem.links, np.arange(len(x)), _SUPPORT, rng)
        return cls(
            F.pad(torch.stack([x, z], 1), (0, 0, 0, 0, 0, 1)),
            F.pad(torch.stack(traits, 1), (0, 0, 0, 1)),
            F.pad(torch.from_numpy(near), (0, 0, 0, 1), value=neighbours.NONE),
        )

    def tasks(self, rows: np.ndarray, targets: Tensor | None = None) -> ro.Tasks:
        """Return a task for each row of neighbours, ``[tasks, neighbours]``.

        The query pools the row. The support set asks the same of its first few members, whose
        vectors are known. Padding has zero inputs and so no gradient, and needs no mask.
        """
        query = torch.from_numpy(rows)[:, None]
        support = query[:, 0, :_SUPPORT]
        wanted = F.normalize(self.views[support, 0], dim=-1)
        targets = wanted[:, 0] if targets is None else targets
        return ro.Tasks(
            self._inputs(self.near[support]), wanted, self._inputs(query), targets[:, None]
        )

    def _inputs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        views, traits = self.views[rows], self.traits[rows]
        z = views[..., 1, :]
        agreement = F.cosine_similarity(z, z.sum(-2, keepdim=True) - z, dim=-1)
        count = traits[..., 0].sum(-1, keepdim=True).clamp(1, _SUPPORT).log().expand_as(agreement)
        return views, torch.cat([traits, torch.stack([agreement, count], -1)], -1)
