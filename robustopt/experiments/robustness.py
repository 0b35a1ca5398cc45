"""Measures of robustness. Each scores any adapter on every task of a batch."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import InstanceOf, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from robustopt._torch.borrowing import scratch_buffers
from robustopt._torch.trees import tree_map_only
from robustopt.adapter import AdversarialAdapter
from robustopt.adversaries import NormBall, uphill
from robustopt.engine.task_learner import inner_gradients, usable
from robustopt.experiments.grading import grades, has_class_scores
from robustopt.experiments.measures import Measure, accuracy, on_any_tasks, query_loss
from robustopt.extension.settings import Settings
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
        bounds: The range of a feature, as for `NormBall`.
    """

    radius: NonNegativeFloat = 0.05
    norm: Any = 2
    steps: PositiveInt = 10
    restarts: NonNegativeInt = 1
    scale: float | None = None
    bounds: tuple[InstanceOf[Tensor] | float, InstanceOf[Tensor] | float] | None = None

    @on_any_tasks
    def __call__(self, adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
        ball = NormBall(**{key: value for key, value in self if key != "restarts"})
        outputs = adapter.predict(tasks)
        right, is_plain = (
            grades(outputs, tasks, adapter.loss),
            has_class_scores(outputs, tasks.query_y),
        )
        # Only the user's loss knows how outputs of any other layout meet their labels.
        raised = margin_loss if is_plain else None
        for attack in [ball] + [ball.replace(random_start=True)] * self.restarts:
            outputs = adapter.predict(tasks, attack=attack, attack_loss=raised)
            right &= grades(outputs, tasks, adapter.loss)
        site = adapter.attack_site(tasks.query_x)
        if (
            is_plain
            and site.layer is None
            and not tasks.is_ragged
            and torch.is_tensor(tasks.query_y)
        ):
            x, way = site.read(tasks.query_x), _towards_a_rival(tasks.map_inputs(site.read))
            ball = ball.replace(steps=1, step_size=1.0).flattened(x.shape[2:])
            shifted = x + ball(lambda _: way, _flat(x.detach())).view_as(x)
            outputs = adapter.predict(replace(tasks, query_x=site.write(tasks.query_x, shifted)))
            right &= grades(outputs, tasks)
        return right.percent()


class PoisonedAccuracy(Settings):
    """Clean-query accuracy after every support sample has moved within an ℓ2 ball.

    Each task gets the worse of two attacks: samples move towards the other classes, or, where the
    adaptation is differentiable, up the gradient of the queries' `margin_loss`. It does not apply
    to graphs, or to inputs that are attacked at a layer.

    Attributes:
        radius: The longest move, as a share of the sample's norm.
        steps: Ascent steps.
    """

    radius: NonNegativeFloat = 0.05
    steps: PositiveInt = 3

    @on_any_tasks
    def __call__(self, adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
        site, y = adapter.attack_site(tasks.support_x), main_tensor(tasks.support_y)
        if site.layer is not None or tasks.is_ragged or y.ndim != 2:
            return torch.full([len(tasks)], math.nan)
        x = site.read(tasks.support_x)
        raised = margin_loss if has_class_scores(adapter.predict(tasks), y) else adapter.loss

        def holding(samples: Tensor) -> Tasks:
            return replace(tasks, support_x=site.write(tasks.support_x, samples.view_as(x)))

        flat = _flat(x.detach())
        others = y[:, :, None] != y[:, None]
        if tasks.support_mask is not None:
            others &= tasks.support_mask[:, None]
        rivals = F.normalize(others.to(x.dtype), p=1, dim=2) @ flat

        def harm(samples: Tensor) -> Tensor:
            with inner_gradients(), scratch_buffers():
                samples = usable(samples).detach().requires_grad_()
                loss = adapter.meta_loss(holding(samples), loss=raised)
                return torch.autograd.grad(loss, samples, materialize_grads=True)[0]

        ball = NormBall(radius=self.radius, steps=self.steps)
        poisoned = [flat + ball(way, flat) for way in (lambda _: rivals - flat, harm)]
        scores = [accuracy(adapter, holding(p)) for p in poisoned]
        return torch.minimum(*scores)


class MislabelledAccuracy(Settings):
    """Accuracy when the first ``wrong`` support samples of each class bear the next label."""

    wrong: NonNegativeInt = 1

    @on_any_tasks
    def __call__(self, adapter: AdversarialAdapter, tasks: Tasks) -> Tensor:
        y = main_tensor(tasks.support_y)
        if y.ndim != 2:
            return torch.full([len(tasks)], math.nan)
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
        here = query_loss(adapter, tasks)
        with inner_gradients(), scratch_buffers():
            grads = torch.autograd.grad(adapter.meta_loss(tasks), weights, materialize_grads=True)
            originals = [weight.data for weight in weights]
            try:
                for weight, way in zip(weights, uphill(grads), strict=True):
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
        return _flat(torch.zeros_like(x))
    classes = torch.arange(max(int(tasks.support_y.max()), int(y.max())) + 1, device=y.device)
    members = tasks.support_y[:, None] == classes[:, None]
    if tasks.support_mask is not None:
        members &= tasks.support_mask[:, None]
    means = F.normalize(members.to(x.dtype), p=1, dim=2) @ _flat(support).nan_to_num()
    barred = (y[..., None] == classes) | ~members.any(2)[:, None]
    rivals = torch.cdist(_flat(x), means).masked_fill(barred, math.inf).argmin(2)
    return (F.one_hot(rivals, len(classes)) - F.one_hot(y, len(classes))).to(x.dtype) @ means


def margin_loss(outputs: Any, y: Any) -> Tensor:
    """Return the lead of the best wrong class. Unlike cross-entropy, it never saturates."""
    outputs, y = main_tensor(outputs), main_tensor(y)
    own = y[..., None] == torch.arange(outputs.shape[-1], device=y.device)
    return (outputs.masked_fill(own, -math.inf).amax(-1) - (outputs * own).sum(-1)).mean()


def _flat(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], -1)
