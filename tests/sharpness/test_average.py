import copy

import pytest
import torch
from torch import nn

import robustopt as ro


def walk(path, dtype=torch.float64, **settings):
    """Return a weight that has been stepped through these values, and its optimizer."""
    w = nn.Parameter(torch.zeros((), dtype=dtype))
    optimizer = ro.SharpnessMetaOptimizer(torch.optim.SGD([w], 1), probability=0, **settings)
    for value in path:
        optimizer.step(lambda value=value: ((w - value) ** 2 / 2).backward())
    return w, optimizer


def test_an_update_counts_as_about_the_square_of_its_number():
    path, time = torch.randn(30).double(), torch.arange(1, 31).double()
    w, optimizer = walk(path)
    with optimizer.averaged():
        assert w.item() == pytest.approx((time * (time + 1)) @ path / (time @ (time + 1)))
    assert w.item() == pytest.approx(path[-1])


def test_half_precision_weights_have_an_average_that_keeps_moving():
    w, optimizer = walk([1.0] * 200 + [1.0625] * 200, torch.bfloat16)
    with optimizer.averaged():
        assert w > 1.05


def test_it_can_be_turned_off():
    w, optimizer = walk([1, 5], average=False)
    with optimizer.averaged():
        assert w == 5
    assert optimizer.state_dict()["param_groups"][0]["averaging"] == {"count": 0}


def test_a_step_inside_is_refused_and_the_live_weights_come_back():
    w, optimizer = walk([1, 5])
    with pytest.raises(RuntimeError, match="averaged"), optimizer.averaged():
        optimizer.step(w.backward)
    assert w == 5


@pytest.mark.parametrize("affine", [True, False])
def test_batch_normalisation_has_the_statistics_of_the_averaged_weights(affine):
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, affine=affine, momentum=0.5))
    stranger, x = copy.deepcopy(model), torch.randn(500, 1)
    optimizer = ro.SharpnessMetaOptimizer(torch.optim.SGD(model.parameters(), 0.05), probability=0)
    for _ in range(100):  # The bias drifts by 5, so its average lags by more than 1.
        optimizer.step(lambda: (0 * model(x).sum() + model[0].bias.sum()).backward())
        stranger(x + model[0].bias.detach())
    before = copy.deepcopy([model.state_dict(), stranger.state_dict()])
    with optimizer.averaged():
        offset = model[0](x).mean() - model[1].running_mean
        assert offset.abs() < 0.15 < 1 < (model[0].bias - before[0]["0.bias"]).abs()
        torch.testing.assert_close(stranger.state_dict(), before[1], rtol=0, atol=0)
        model(x)
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
