"""MAML from ``torch.func`` and autograd alone: one task after another, on any module."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call


@dataclass
class ByHand:
    """The adapter's ``backward`` and ``predict`` without an adversary."""

    model: nn.Module
    lr: float
    loss: Callable = F.cross_entropy
    steps: int = 1
    adapted: str = ""

    def backward(self, tasks):
        for support_x, support_y, x, y in tasks:
            weights = self._adapt(support_x, support_y, {})
            (self.loss(self._run(weights, x), y) / len(tasks)).backward()

    def predict(self, tasks):
        outputs = []
        for support_x, support_y, x, _ in tasks:
            buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
            outputs.append(self._run(self._adapt(support_x, support_y, buffers), x).detach())
        return torch.stack(outputs)

    def _adapt(self, x, y, buffers):
        weights = {name: weight.clone() for name, weight in self.model.named_parameters()}
        names = [n for n, w in weights.items() if w.requires_grad and n.startswith(self.adapted)]
        weights |= buffers
        for _ in range(self.steps):
            loss, moving = self.loss(self._run(weights, x), y), [weights[n] for n in names]
            slopes = torch.autograd.grad(loss, moving, create_graph=True, materialize_grads=True)
            for name, slope in zip(names, slopes, strict=True):
                weights[name] = weights[name] - self.lr * slope
        return weights

    def _run(self, weights, x):
        args, kwargs = ((), x) if isinstance(x, dict) else (x, {})
        return functional_call(self.model, dict(weights), args, kwargs)


def state(module):
    """Return copies of a module's parameters and buffers."""
    return {name: value.clone() for name, value in module.state_dict().items()}
