import numpy as np
import pytest
import torch

import robustopt_graph as graph
from robustopt_graph.reduction import without_noise_floor

RNG = np.random.default_rng(0)


def test_faint_noise_on_words_changes_the_default_views_little(make_graph):
    data = make_graph(width=200)
    data.x = (data.x > 3).float()
    clean = graph.HopMix().prepare(data).flatten(1)
    data.x += 0.005 * torch.randn_like(data.x)
    noisy = graph.HopMix().prepare(data).flatten(1)
    assert (noisy @ noisy.T - clean @ clean.T).norm() < 0.05 * (clean @ clean.T).norm()


@pytest.mark.parametrize(
    "x",
    [
        RNG.normal(size=(500, 20)),
        RNG.normal(size=(500, 20)) * np.logspace(-6, 6, 20),
        *(RNG.lognormal(sigma=sigma, size=(500, 20)) for sigma in (1, 2, 4)),
        RNG.geometric(0.2, size=(500, 20)) * (RNG.random((500, 20)) < 0.1),
        np.zeros((5, 3)),
    ],
)
def test_real_measurements_are_never_taken_for_noise(x):
    assert without_noise_floor(x) is x
