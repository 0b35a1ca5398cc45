import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import robustopt as ro
from reference import close, slope

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("penalty", [0.76, 4.0])
def test_wasserstein_finds_the_optimum_of_a_linear_loss(penalty):
    uphill = torch.tensor([[3.0, -1.0]])
    adversary = ro.Wasserstein(penalty=penalty, steps=300, scale=1.0)
    close(adversary(lambda _: uphill, torch.ones(1, 2)), uphill / (2 * penalty))


@pytest.mark.parametrize("norm", [2, math.inf])
def test_norm_ball_finds_the_optimum_of_a_linear_loss(norm):
    uphill = torch.tensor([[3.0, -4.0]])
    shift = ro.NormBall(radius=0.5, norm=norm, scale=1.0)(lambda _: uphill, torch.ones(1, 2))
    close(shift, 0.5 * (uphill / 5 if norm == 2 else uphill.sign()))


@pytest.mark.parametrize("adversary", [ro.Wasserstein(), ro.NormBall(), ro.NormBall(norm=math.inf)])
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_defaults_do_not_depend_on_the_scale_of_the_features(adversary, scale):
    model, x, y = nn.Linear(6, 3), torch.randn(5, 6), torch.randint(3, (5,))
    scaled = adversary(lambda v: slope(lambda u: model(u / scale), v, y), x * scale)
    close(scaled / scale, adversary(lambda v: slope(model, v, y), x))


@given(
    seed=st.integers(0, 999),
    radius=st.floats(0.01, 2),
    steps=st.integers(1, 6),
    norm=st.sampled_from([2, math.inf, "wasserstein"]),
)
def test_shifts_keep_to_their_budget_and_never_lower_a_convex_loss(seed, radius, steps, norm):
    with ro.seeded(seed):
        model, x, y = nn.Linear(6, 2), torch.randn(5, 6), torch.randint(2, (5,))
    if norm == "wasserstein":
        adversary, norm = ro.Wasserstein(limit=radius, steps=steps), 2
        budget = radius * x.norm(dim=1).max()
    else:
        adversary = ro.NormBall(radius=radius, norm=norm, steps=steps)
        budget = radius * x.norm(norm, dim=1)

    shift = adversary(lambda v: slope(model, v, y), x)

    assert (shift.norm(norm, dim=1) <= budget * (1 + 1e-12)).all()
    before, after = (F.cross_entropy(model(v), y, reduction="none") for v in (x, x + shift))
    assert (after >= before).all()


def test_bounds_keep_pixels_in_range():
    x = torch.rand(4, 9)
    ball = ro.NormBall(radius=0.5, norm=math.inf, scale=1.0, bounds=(0, 1), random_start=True)
    close(x + ball(torch.ones_like, x), (x + 0.5).clamp(max=1))


def test_an_ascent_that_would_diverge_is_refused():
    with pytest.raises(ValueError, match="lower step_size"):
        ro.Wasserstein(penalty=20)
