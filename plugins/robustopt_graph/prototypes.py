"""A classifier whose head starts at the class means, and the meta-learner that starts it so."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import robustopt as ro

SCALE = 20.0
"""Turns cosines into logits."""
_SOFT_SCALE = 4.0
"""The same for soft k-means, where a doubtful query should count for both sides."""


class Prototypes(ro.SolvedHead):
    """Scores each class by the cosine between an embedded node and the class's row of the head.

    Args:
        body: Embeds the inputs.
        width: The size of an embedding.
        ways: The number of classes.
        trimmed: Give less weight to an example that lies nearer another class's mean.
    """

    def __init__(self, body: nn.Module, width: int, ways: int, trimmed: bool = True) -> None:
        super().__init__(body, ways)
        self.head = nn.Parameter(torch.zeros(ways, width))
        self.trimmed = trimmed

    def score(self, z: Tensor) -> Tensor:
        return SCALE * super().score(z)

    def forward(self, x: Tensor) -> Tensor:
        return self.score(self.embed(x))

    def embed(self, x: Tensor) -> Tensor:
        return F.normalize(self.body(x), dim=-1)

    def solve(self, z: Tensor, y: Tensor) -> Tensor:
        """Return the unit-length class means of embeddings, ``[*tasks, ways, width]``."""
        members = self.members(z, y)
        means = F.normalize(members.mT @ z, dim=-1)
        if self.trimmed:
            belief = (3 * z @ means.mT).softmax(-1)
            means = F.normalize((members * belief).mT @ z, dim=-1)
        return means

    def transduce(self, z: Tensor, y: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means and a bias for each, after soft k-means on one task's embedded queries.

        The classes' estimated sizes count for a little, so that a large one is not split. However
        many the queries are, they weigh at most ten for each class, so the examples keep their say.
        """
        means, ways = self.solve(z, y), len(self.head)
        anchors = 1.5 * means * y.bincount(minlength=ways)[:, None]
        share, bias = min(1, 10 * ways / len(queries)), means.new_zeros(ways)
        for _ in range(10):
            belief = share * (_SOFT_SCALE * (queries @ means.T + bias)).softmax(-1)
            means = F.normalize(anchors + belief.T @ queries)
            bias = 0.35 / _SOFT_SCALE * belief.sum(0).log1p()
        return means, bias


class ProtoMAML(ro.ClosedForm):
    """MAML on the head of `Prototypes`, from the class means (Triantafillou et al., 2020).

    Args:
        module: The classifier.
        lr: The first inner rate, which is then meta-learned.
    """

    module: Prototypes

    def __init__(self, module: Prototypes, lr: float = 0.05) -> None:
        if not isinstance(module, Prototypes):
            raise ValueError("proto-maml needs the backbone hop-mix or smoothed.")
        super().__init__(module, lr)
        self.log_rate = nn.Parameter(torch.tensor(0.0))

    def descent(self) -> ro.Descent:
        return replace(super().descent(), rates={"head": self.lr * self.log_rate.exp()})


def soft_error(outputs: Tensor, y: Tensor) -> Tensor:
    """Return the chance of a wrong label, averaged over the classes present.

    Unlike cross-entropy it is bounded, so a mislabelled example cannot dominate an update.
    """
    members = (y[:, None] == torch.arange(outputs.shape[-1], device=y.device)).to(outputs.dtype)
    counts = members.sum(0)
    right = (outputs.softmax(-1) * members).sum(0) / counts.clamp_min(1)
    return 1 - right.sum() / (counts > 0).sum()
