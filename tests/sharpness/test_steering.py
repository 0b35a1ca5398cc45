import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import robustopt as ro
from robustopt.sharpness.steering import Steering

CURVATURES = torch.logspace(-2, 0, 20)


def bowl(runs=1, **settings):
    start = CURVATURES.reciprocal()
    weights = [nn.Parameter(start.clone()) for _ in range(runs)]
    groups = [{"params": [w]} for w in weights]
    return weights, ro.SharpnessMetaOptimizer(torch.optim.SGD(groups, 1e-3), **settings)


def update(weights, optimizer):
    """Return the gradients of each pass."""
    passes = []
    optimizer.zero_grad()
    for _ in optimizer.replay([0]):
        sum((w.sin() * CURVATURES).sum() for w in weights).backward()
        passes.append([w.grad.clone() for w in weights])
    optimizer.step()
    return passes


def test_without_a_gap_every_update_takes_one_pass():
    weights, optimizer = bowl()
    optimizer.observe(1.0, 1.1)
    assert (optimizer.radius, optimizer.probability) == (0, 0)
    assert {len(update(weights, optimizer)) for _ in range(300)} == {1}


def test_noise_alone_hardly_ever_starts_the_second_pass():
    steering, shares = Steering(), []
    for seen, unseen in np.random.default_rng(0).lognormal(0, 0.5, (2000, 2)):
        steering.observe(seen, unseen)
        shares.append(steering.probability)
    assert np.mean(shares) < 0.02


def test_the_radius_settles_where_the_gradient_turns_as_wanted_and_fades_with_the_gap():
    weights, optimizer = bowl()
    for _ in range(100):
        optimizer.observe(0.1, 1.0)
        (first,), (second,) = update(weights, optimizer)
    assert torch.cosine_similarity(first, second, 0) == pytest.approx(0.7, abs=0.02)
    for _ in range(10):
        optimizer.observe(1.0, 1.0)
    assert len(update(weights, optimizer)) == 1


@pytest.mark.parametrize("losses", [(0.1, 1.0), (1.0, 1.0)])
@pytest.mark.parametrize("name", ["radius", "probability"])
def test_a_given_setting_stays_fixed(name, losses):
    weights, optimizer = bowl(**{name: 0.3})
    for _ in range(10):
        optimizer.observe(*losses)
        update(weights, optimizer)
    assert getattr(optimizer, name) == 0.3


@pytest.mark.parametrize("direction", [None, "first-order"])
def test_runs_are_steered_as_if_each_were_alone(direction):
    gaps, together = [1.0, 0.8, 0.1], bowl(3, per_group=True, direction=direction)
    alone = [bowl(direction=direction) for _ in gaps]
    for _ in range(30):
        together[1].observe(gaps, torch.ones(3))
        update(*together)
        for run, loss in zip(alone, gaps, strict=True):
            run[1].observe(loss, 1)
            update(*run)
    torch.testing.assert_close(together[0], [run[0][0] for run in alone], rtol=0, atol=0)
    assert not torch.equal(together[0][0], together[0][2])


@pytest.mark.parametrize("how", ["state_dict", "deepcopy"])
def test_a_copy_goes_on_as_the_original_does(how):
    weights, optimizer = bowl()
    for _ in range(12):
        optimizer.observe(0.65, 1.0)
        update(weights, optimizer)
    twins, twin = copy.deepcopy((weights, optimizer))
    if how == "state_dict":
        twin = ro.SharpnessMetaOptimizer(torch.optim.SGD(twins, 1))
        twin.load_state_dict(optimizer.state_dict())
    found = []
    for each in (weights, optimizer), (twins, twin):
        for _ in range(5):
            each[1].observe(0.7, 1.0)
            update(*each)
        with each[1].averaged():
            found.append((each[0][0].tolist(), each[1].radius, each[1].probability))
    assert found[0] == found[1]


@given(st.lists(st.tuples(*[st.floats(-10, 10, width=16)] * 2), max_size=15), st.integers(-20, 20))
def test_the_strength_has_no_unit_and_ignores_what_is_not_finite(losses, exponent):
    plain, scaled = Steering(), Steering()
    for pair in losses:
        plain.observe(*pair)
        scaled.observe(*(loss * 2.0**exponent for loss in pair))
        scaled.observe(math.nan, math.inf)
    assert 0 <= plain.strength == pytest.approx(scaled.strength)


def test_a_loss_for_each_task_is_refused():
    with pytest.raises(ValueError, match="mean loss"):
        bowl()[1].observe(torch.ones(8), 1.0)
