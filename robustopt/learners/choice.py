"""Chooses the fastest learner that is exact for a model and a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from robustopt.adversaries import Adversary
from robustopt.algorithms.descent import Descent
from robustopt.learners.chain import Chain, Linear
from robustopt.learners.factored import worth_factoring
from robustopt.tasks import Tasks

Kind = Literal["loop", "stacked", "span"]


@dataclass(frozen=True)
class Path:
    """The learner that a batch takes, and why it takes no faster one."""

    kind: Kind
    reason: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason}"


def read_chain(descent: Descent, tasks: Tasks) -> Chain:
    """Split a model into known and unknown layers, for these inputs."""
    flat = isinstance(tasks.support_x, Tensor) and tasks.support_x.ndim == 3
    return Chain.of(descent.module) if flat and descent.start is None else Chain.opaque()


def choose(
    runs: Sequence[Descent], chain: Chain, tasks: Tasks, adversaries: Sequence[Adversary]
) -> Path:
    if reason := _why_not_stacked(runs, chain, tasks):
        return Path("loop", reason)
    if reason := _why_not_span(runs[0], chain, tasks, adversaries):
        return Path("stacked", reason)
    return Path("span", "the model starts with a linear layer on wide inputs")


def is_dense(runs: Sequence[Descent], chain: Chain, x: Tensor) -> bool:
    """Tell whether the model is a perceptron whose step can be written out."""
    return (
        not chain.rest
        and bool(chain.layers)
        and isinstance(chain.layers[0], Linear)
        and not any(isinstance(rate, Tensor) for run in runs for rate in run.rates.values())
        and all(run.rates == runs[0].rates for run in runs[1:])
        and not is_autocast(x)
    )


def is_heavy(descent: Descent, chain: Chain, tasks: Tasks, updates: int | None) -> bool:
    """Tell whether one task of a perceptron keeps a CPU busy, so that stacking only adds copies."""
    samples = tasks.support_y.shape[1]
    if chain.rest or samples < 32 or not tasks.support_y.is_cpu:
        return False
    if updates is not None and worth_factoring(descent.module, chain.layers, updates * samples):
        return False
    return samples * sum(weight.numel() for weight in descent.module.parameters()) > 5e6


def is_autocast(x: Tensor) -> bool:
    kind = x.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _why_not_stacked(runs: Sequence[Descent], chain: Chain, tasks: Tasks) -> str | None:
    if not chain.rest:
        return None
    if len(tasks) == 1 and not chain.layers:
        return "one task gains nothing from vmap"
    if tasks.support_mask is not None or tasks.query_mask is not None:
        return "the model may mix samples, so it must not see padding"
    for name, layer in runs[0].module.named_modules():
        label = f"{type(layer).__name__} {name!r}"
        if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            return f"{label} has no vmap rule"
        if isinstance(layer, _NormBase) and layer.training and layer.track_running_stats:
            return f"{label} tracks running statistics"
        if len(runs) > 1 and any(buffer is not None for buffer in layer._buffers.values()):
            return f"{label} has buffers, which may differ between the runs"
    return None


def _why_not_span(
    descent: Descent, chain: Chain, tasks: Tasks, adversaries: Sequence[Adversary]
) -> str | None:
    first = chain.layers[0] if chain.layers else None
    if not isinstance(first, Linear) or first.weight not in descent.rates:
        return "the model does not start with an adapted, untied nn.Linear"
    rate, x = descent.rates[first.weight], tasks.support_x
    if isinstance(rate, Tensor) and rate.numel() > 1:
        return "a rate for each weight leaves the span"
    for adversary in adversaries:
        if not getattr(adversary, "stays_in_span", False):
            return f"{type(adversary).__name__}, with these settings, leaves the span"
    if x.requires_grad or tasks.query_x.requires_grad:
        return "the inputs need gradients"
    if x.dtype not in (torch.float32, torch.float64) or is_autocast(x):
        return "the span needs float32 or float64"
    hidden = len(descent.module.get_parameter(first.weight))
    if x.shape[2] <= x.shape[1] + (hidden if adversaries else 0):
        return "the inputs are no wider than their span"
    return None
