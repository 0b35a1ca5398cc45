"""Learners whose head is solved from the support set, on any body: ProtoNet and R2-D2."""

from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustopt.algorithms.descent import Descent
from robustopt.algorithms.maml import MAML
from robustopt.tasks import Inputs, call, main_tensor


class SolvedHead(nn.Module):
    """A body under a linear head that `solve` computes from a task's support set.

    Args:
        body: Gives each sample a vector. Of several outputs the first counts, and it is flattened.
        ways: The number of classes; by default, one more than the largest support label.
    """

    def __init__(self, body: nn.Module, ways: int | None = None) -> None:
        super().__init__()
        self.body, self.ways = body, ways
        self.head = nn.Parameter(torch.empty(0))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.head.ndim < 2:
            raise RuntimeError("The head comes from a support set. Call clone().adapt_to(x, y).")
        return self.score(self.embed(kwargs or args))

    def embed(self, x: Inputs) -> Tensor:
        return main_tensor(call(self.body, x)).flatten(1)

    def score(self, z: Tensor) -> Tensor:
        return z @ self.head.mT

    def solve(self, z: Tensor, y: Tensor) -> Tensor:
        """Return the head for these embeddings and targets."""
        raise NotImplementedError

    def members(self, z: Tensor, y: Tensor) -> Tensor:
        """Return the labels one-hot, ``[*tasks, samples, ways]``."""
        # The meta device has no labels to read, and there are no more classes than samples.
        ways = self.ways or (y.shape[-1] if y.is_meta else int(y.max()) + 1)
        classes = torch.arange(ways, device=y.device)
        return (y[..., None] == classes).to(z.dtype)


class ClosedForm(MAML):
    """Starts the head of a `SolvedHead` at its solution, and meta-learns all else.

    Args:
        module: The model.
        lr: Above zero, the head then takes the adapter's steps, as in Proto-MAML. Only those
            steps see an attack on the support set.
    """

    def __init__(self, module: SolvedHead, lr: float = 0.0) -> None:
        super().__init__(module, lr, adapted=["head"])

    def descent(self) -> Descent:
        return replace(super().descent(), start=_solved)


class ProtoNet(ClosedForm):
    """Prototypical networks (Snell et al., 2017): ``logit = -scale |z - mean of the class|^2``.

    Args:
        body: The encoder.
        metric: With ``"cosine"``, embeddings and means have unit length.
        scale: Where the meta-learned scale begins; by default 1, or 5 for the cosine.
        ways: See `SolvedHead`.
        lr: See `ClosedForm`.
    """

    def __init__(
        self,
        body: nn.Module,
        *,
        metric: Literal["euclidean", "cosine"] = "euclidean",
        scale: float | None = None,
        ways: int | None = None,
        lr: float = 0.0,
    ) -> None:
        if metric not in ("euclidean", "cosine"):
            raise ValueError(f"metric must be 'euclidean' or 'cosine', not {metric!r}.")
        unit = metric == "cosine"
        super().__init__(_Means(body, ways, unit, scale or (5.0 if unit else 1.0)), lr)


class RidgeHead(ClosedForm):
    """R2-D2 (Bertinetto et al., 2019): ``head = Y^T (Z Z^T + penalty I)^-1 Z``, times a scale.

    ``Y`` holds the labels one-hot, or the targets of a regression.

    Args:
        body: The encoder.
        penalty: Where the meta-learned ridge begins.
        scale: Where the meta-learned scale begins.
        ways: See `SolvedHead`.
        lr: See `ClosedForm`.
    """

    def __init__(
        self,
        body: nn.Module,
        *,
        penalty: float = 1.0,
        scale: float = 1.0,
        ways: int | None = None,
        lr: float = 0.0,
    ) -> None:
        super().__init__(_Ridge(body, ways, penalty, scale), lr)


class _Means(SolvedHead):
    def __init__(self, body: nn.Module, ways: int | None, unit: bool, scale: float) -> None:
        super().__init__(body, ways)
        self.unit, self.log_scale = unit, _logarithm(scale, body)

    def embed(self, x: Inputs) -> Tensor:
        return F.normalize(super().embed(x)) if self.unit else super().embed(x)

    def score(self, z: Tensor) -> Tensor:
        squares = z.square().sum(1, True) + self.head.square().sum(1)
        return self.log_scale.exp() * (2 * z @ self.head.mT - squares)

    def solve(self, z: Tensor, y: Tensor) -> Tensor:
        members = self.members(z, y)
        means = F.normalize(members, p=1, dim=0).mT @ z
        # A class without examples lies far away, where it is no query's nearest.
        far = (members.sum(0)[:, None] == 0) * 10 * z.detach().abs().max()
        return far + (F.normalize(means) if self.unit else means)


class _Ridge(SolvedHead):
    def __init__(self, body: nn.Module, ways: int | None, penalty: float, scale: float) -> None:
        super().__init__(body, ways)
        self.log_penalty, self.log_scale = _logarithm(penalty, body), _logarithm(scale, body)

    def solve(self, z: Tensor, y: Tensor) -> Tensor:
        z = z.to(self.log_penalty.dtype)
        targets = y.reshape(len(y), -1).to(z.dtype) if y.is_floating_point() else self.members(z, y)
        if not y.is_floating_point():
            # A class without examples scores the mean of the others, so it is never the best.
            is_absent = targets.sum(0) == 0
            targets = targets + is_absent * targets.sum(1, True) / (~is_absent).sum()
        ridge = self.log_penalty.exp() * torch.eye(min(z.shape), dtype=z.dtype, device=z.device)
        if len(z) <= z.shape[1]:
            return self.log_scale.exp() * torch.linalg.solve(z @ z.mT + ridge, targets).mT @ z
        return self.log_scale.exp() * torch.linalg.solve(z.mT @ z + ridge, z.mT @ targets).mT


def _solved(model: SolvedHead, x: Inputs, y: Tensor) -> dict[str, Tensor]:
    return {"head": model.solve(model.embed(x), y)}


def _logarithm(value: float, body: nn.Module) -> nn.Parameter:
    if not value > 0:
        raise ValueError(f"A scale or a penalty must be above zero, not {value}.")
    like = next(body.parameters(), torch.empty(0))
    wide = torch.promote_types(like.dtype, torch.float32)
    return nn.Parameter(torch.tensor(value, dtype=wide, device=like.device).log())
