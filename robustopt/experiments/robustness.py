"""Measures of robustness. Each scores any adapter on every task of a batch."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from robustopt._torch.borrowing import scratch_buffers
from robustopt._torch.trees import tree_map_only
from robustopt.adapter import AdversarialAdapter
from robustopt.adversaries import NormBall, uphill
from robustopt.experiments.measures import Measure, accuracy, is_right, percent, query_loss
from robustopt.extension.settings import Settings
from robustopt.rule import Site
from robustopt.tasks import Tasks, main_tensor


class AttackedAccuracy(Settings):
    """The share of queries that are right when clean and after every attack in a ball.

    The attacks are projected ascent on the adapted model, from several starts, and one that needs
    no gradient of it: the worst shift for the classifier by the nearest class mean.

    Attributes:
        radius: Size of the attack.
        norm: 2 or ``math.inf``.
        steps: Ascent steps from each start.
        restarts: Random starts, besides the one at the query itself.
        scale: The unit of the radius; by default, each query's own norm.
        bounds: The range of a feature.
    """

    radius: NonNegativeFloat = 0.05
    norm: Any = 2
    steps: PositiveInt = 10
    restarts: NonNegativeInt = 1
    scale: float | None = None
    bounds: tuple[float, float] | None = None

    def __call__(self, adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
        ball = NormBall(**self.model_dump(exclude={"restarts"}))
        right = is_right(adapter.predict(tasks), tasks)
        for attack in [ball] + [ball.replace(random_start=True)] * self.restarts:
            outputs = adapter.predict(tasks, attack=attack, attack_loss=margin_loss)
            right &= is_right(outputs, tasks)
        if (
            adapter.attack_layer is None
            and isinstance(tasks.query_y, Tensor)
            and tasks.query_y.ndim == 2
        ):
            site = Site(adapter.attack_input)
            x, slope = site.read(tasks.query_x), _towards_a_rival(tasks.map_inputs(site.read))
            shift = ball.replace(steps=1, step_size=1.0)(lambda _: slope, x.detach().flatten(2))
            outputs = adapter.predict(
                replace(tasks, query_x=site.write(tasks.query_x, x + shift.view_as(x)))
            )
            right &= is_right(outputs, tasks)
        return percent(right, tasks)


class PoisonedAccuracy(Settings):
    """Clean-query accuracy after every support sample has moved within an ℓ2 ball.

    Each task gets the worse of two attacks: samples move towards the other classes, or, where the
    adaptation is differentiable, up the gradient of the queries' `margin_loss`. It does not apply
    to inputs that are attacked at a layer.

    Attributes:
        radius: The longest move, as a share of the sample's norm.
        steps: Ascent steps.
    """

    radius: NonNegativeFloat = 0.05
    steps: PositiveInt = 3

    def __call__(self, adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
        if adapter.attack_layer is not None:
            return torch.full([len(tasks)], math.nan)
        site = Site(adapter.attack_input)
        x, y = site.read(tasks.support_x), main_tensor(tasks.support_y)

        def holding(samples: Tensor) -> Tasks:
            return replace(tasks, support_x=site.write(tasks.support_x, samples.view_as(x)))

        flat = x.detach().flatten(2)
        others = y[:, :, None] != y[:, None]
        if tasks.support_mask is not None:
            others &= tasks.support_mask[:, None]
        rivals = F.normalize(others.to(x.dtype), p=1, dim=2) @ flat

        def harm(samples: Tensor) -> Tensor:
            with torch.enable_grad(), scratch_buffers():
                samples = samples.detach().requires_grad_()
                loss = adapter.meta_loss(holding(samples), loss=margin_loss)
                return torch.autograd.grad(loss, samples, materialize_grads=True)[0]

        ball = NormBall(radius=self.radius, steps=self.steps)
        poisoned = [flat + ball(slope, flat) for slope in (lambda _: rivals - flat, harm)]
        scores = [accuracy(adapter, holding(p)) for p in poisoned]
        return torch.minimum(*scores)


class MislabelledAccuracy(Settings):
    """Accuracy when the first ``wrong`` support samples of each class bear the next label."""

    wrong: NonNegativeInt = 1

    def __call__(self, adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
        y = main_tensor(tasks.support_y)
        rank = (y[:, :, None] == y[:, None]).tril(-1).sum(2)
        shifted = (y + 1) % (y.amax(1, keepdim=True) + 1)
        wrong = shifted.where(rank < self.wrong, y)
        targets = tree_map_only(Tensor, lambda each: wrong if each is y else each, tasks.support_y)
        return accuracy(adapter, replace(tasks, support_y=targets))


class Sharpness(Settings):
    """How far the query loss rises when the prior moves ``radius`` up the batch's meta-gradient.

    A negative radius moves down it, so several radii give a slice of the loss surface.
    """

    radius: float = 0.05

    def __call__(self, adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
        weights = [weight for weight in adapter.parameters() if weight.requires_grad]
        with torch.enable_grad(), scratch_buffers():
            slopes = torch.autograd.grad(adapter.meta_loss(tasks), weights, materialize_grads=True)
        here, originals = query_loss(adapter, tasks), [weight.data for weight in weights]
        try:
            for weight, way in zip(weights, uphill(slopes), strict=True):
                weight.data = weight.data + self.radius * way
            return query_loss(adapter, tasks) - here
        finally:
            for weight, original in zip(weights, originals, strict=True):
                weight.data = original


def robustness_measures(shots: int = 1) -> dict[str, Measure]:
    """Return curves of the measures, named ``curve=size``; wrong labels need three shots."""

    def curves() -> Iterator[tuple[str, float, Measure]]:
        for radius in 0.02, 0.05, 0.1:
            yield "l2 attack", radius, AttackedAccuracy(radius=radius)
        for radius in 0.005, 0.01, 0.02:
            yield "linf attack", radius, AttackedAccuracy(radius=radius, norm=math.inf)
        for radius in 0.02, 0.05, 0.1:
            yield "poisoned support", radius, PoisonedAccuracy(radius=radius)
        for wrong in range(1, min((shots + 1) // 2, 4)):
            yield "wrong labels", wrong, MislabelledAccuracy(wrong=wrong)
        for radius in -0.1, -0.05, 0.05, 0.1:
            yield "sharpness", radius, Sharpness(radius=radius)

    return {f"{curve}={size}": measure for curve, size, measure in curves()}


def _towards_a_rival(tasks: Tasks) -> Tensor:
    """Return, for each query, the way from its class's mean to the nearest other one."""
    support, x, y = tasks.support_x.detach(), tasks.query_x.detach(), tasks.query_y.clamp_min(0)
    if support.shape[2:] != x.shape[2:]:
        return torch.zeros_like(x).flatten(2)
    classes = torch.arange(max(int(tasks.support_y.max()), int(y.max())) + 1, device=y.device)
    members = tasks.support_y[:, None] == classes[:, None]
    if tasks.support_mask is not None:
        members &= tasks.support_mask[:, None]
    means = F.normalize(members.to(x.dtype), p=1, dim=2) @ support.flatten(2).nan_to_num()
    barred = (y[..., None] == classes) | ~members.any(2)[:, None]
    rivals = torch.cdist(x.flatten(2), means).masked_fill(barred, math.inf).argmin(2)
    return (F.one_hot(rivals, len(classes)) - F.one_hot(y, len(classes))).to(x.dtype) @ means


def margin_loss(outputs: Any, y: Any) -> Tensor:
    """Return the lead of the best wrong class. Unlike cross-entropy, it never saturates."""
    outputs, y = main_tensor(outputs), main_tensor(y)
    own = y[..., None] == torch.arange(outputs.shape[-1], device=y.device)
    return (outputs.masked_fill(own, -math.inf).amax(-1) - (outputs * own).sum(-1)).mean()
