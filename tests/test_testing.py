from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import robustopt as ro
import robustopt_graph as graph


class Sign:
    stays_in_span = True

    def __call__(self, gradient, x):
        return 0.1 * gradient(x).sign()


@pytest.mark.parametrize("adversary", [ro.Wasserstein(), ro.NormBall(), ro.NormBall(norm=np.inf)])
def test_the_bundled_adversaries_conform(adversary):
    ro.testing.check_adversary(adversary)


@pytest.mark.parametrize(
    ("adversary", "fault"),
    [
        (Sign(), "leaves the span"),
        (lambda g, x: g(x) / g(x).norm(), "NaN"),
        (lambda g, x: x[0], "like"),
    ],
)
def test_a_faulty_adversary_is_caught(adversary, fault):
    with pytest.raises(AssertionError, match=fault):
        ro.testing.check_adversary(adversary)


def test_a_leaking_or_unseeded_sampler_is_caught():
    data = graph.load_dataset("digits")
    split = graph.Episodes().splits(data, np.random.default_rng(0))[0]

    def unseeded(count, _):
        return split.train(count, np.random.default_rng(torch.randint(99, ()).item()))

    for train, fault in (split.test, "reach training"), (unseeded, "rng alone"):
        sampler = SimpleNamespace(splits=lambda *_, train=train: [replace(split, train=train)])
        with pytest.raises(AssertionError, match=fault):
            ro.testing.check_sampler(sampler, data)
