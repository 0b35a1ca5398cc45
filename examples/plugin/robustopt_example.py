"""A backbone, a sampler and an adversary. A factory's keywords are its settings in YAML."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

import robustopt as ro


@dataclass(frozen=True)
class Perceptron:
    """A backbone that ignores the graph."""

    hidden: int = 32

    def prepare(self, data):
        return nn.functional.normalize(data.x - data.x.mean(0))

    def build(self, inputs, outputs):
        first, last = nn.Linear(inputs.shape[1], self.hidden), nn.Linear(self.hidden, outputs)
        return nn.Sequential(first, nn.ReLU(), last)


@dataclass(frozen=True)
class OddAndEven:
    """A sampler of two-way tasks that trains on the even classes and tests on the odd ones."""

    shots: int = 1

    def splits(self, data, rng):
        classes = [np.flatnonzero(data.y == label) for label in data.y.unique()]
        train, test = partial(self.draw, classes[::2]), partial(self.draw, classes[1::2])
        return [ro.Split(train=train, test=test, outputs=2)]

    def draw(self, classes, count, rng):
        pairs = [rng.choice(len(classes), 2, replace=False) for _ in range(count)]
        picks = [[rng.choice(classes[c], 2 * self.shots, replace=False) for c in p] for p in pairs]
        support, query = (part.flatten(1) for part in torch.tensor(np.array(picks)).chunk(2, 2))
        y = torch.arange(2).repeat_interleave(self.shots).expand(count, -1)
        return ro.Tasks(support, y, query, y)


@dataclass(frozen=True)
class UniformNoise:
    """An adversary that ignores the model: a control for learned perturbations."""

    radius: float = 0.01

    def __call__(self, gradient, x):
        return self.radius * (2 * torch.rand_like(x) - 1)


@ro.hookimpl
def robustopt_backbones():
    return {"perceptron": Perceptron}


@ro.hookimpl
def robustopt_samplers():
    return {"odd-and-even": OddAndEven}


@ro.hookimpl
def robustopt_adversaries():
    return {"uniform-noise": UniformNoise}
