import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import robustopt as ro
from reference import close, gradient, loop_loss

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def tasks(float64):
    y = torch.arange(20).remainder(2).expand(12, 20)
    x = torch.randn(12, 2, 30)[torch.arange(12)[:, None], y] + 2 * torch.randn(12, 20, 30)
    return ro.Tasks(x[:, :10], y[:, :10], x[:, 10:], y[:, 10:])


def plain(learner=None):
    learner = learner or ro.MAML(nn.Linear(30, 2), 0.5)
    return ro.AdversarialAdapter(learner, F.cross_entropy, adversary=None)


@pytest.mark.parametrize(("norm", "dual", "radius"), [(2, 2, 0.1), (math.inf, 1, 0.05)])
def test_attacked_accuracy_is_exact_for_a_linear_model(tasks, norm, dual, radius):
    adapter, expected = plain(), []
    for x, y, query_x, query_y in tasks:
        learner = adapter.clone().adapt_to(x, y)
        margin = learner(query_x).diff()[:, 0] * (2 * query_y - 1)
        reach = radius * query_x.norm(norm, dim=1) * learner.module.weight.diff(dim=0).norm(dual)
        expected.append(100 * (margin > reach).double().mean())
    found = ro.AttackedAccuracy(radius=radius, norm=norm)(adapter, tasks)
    close(found, torch.stack(expected))
    assert 20 < found.mean() < ro.accuracy(adapter, tasks).mean() - 10


@pytest.mark.parametrize("learner", [ro.MAML, ro.Reptile])
def test_poison_lowers_accuracy_with_its_size(tasks, learner):
    adapter = plain(learner(nn.Linear(30, 2), 0.5))
    none, some = (ro.PoisonedAccuracy(radius=r)(adapter, tasks) for r in (0, 0.8))
    close(none, ro.accuracy(adapter, tasks))
    assert some.mean() < none.mean() - 10


def test_one_label_of_each_class_is_made_wrong(tasks):
    adapter, y = plain(), tasks.support_y.clone()
    y[:, :2] = 1 - y[:, :2]
    close(
        ro.MislabelledAccuracy()(adapter, tasks), ro.accuracy(adapter, replace(tasks, support_y=y))
    )


def test_sharpness_is_the_rise_along_the_meta_gradient(tasks):
    adapter = plain()
    twin, before = copy.deepcopy(adapter.learner), parameters_to_vector(adapter.parameters())
    here = loop_loss(twin, tasks, 1)
    uphill = F.normalize(gradient(twin, here.backward), dim=0)
    vector_to_parameters(before.detach() + 0.3 * uphill, twin.parameters())
    close(ro.Sharpness(radius=0.3)(adapter, tasks).mean(), loop_loss(twin, tasks, 1) - here)
    assert torch.equal(parameters_to_vector(adapter.parameters()), before)


def test_any_wrapped_learner_gets_a_table_json_and_a_plot(l2l, tasks, tmp_path):
    model = nn.Sequential(nn.Linear(30, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    curved = l2l.algorithms.GBML(model, l2l.optim.transforms.MetaCurvatureTransform, lr=0.1)
    before = copy.deepcopy(model.state_dict())
    adapters = {"linear": plain(), "curved": plain(curved)}

    report = ro.evaluate(adapters, tasks[:2], ro.robustness_measures(shots=5))
    ro.plot(report, tmp_path / "curves.png")

    row = report.results()[1]
    assert row["more"]["l2 attack=0.1"]["mean"] <= row["accuracy"]
    assert "wrong labels=2" in str(report)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert model.training
    close(model.state_dict(), before)
