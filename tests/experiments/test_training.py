import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import robustopt as ro
from reference import random_tasks


def trained(steps, lr=0.1, **options):
    maml = ro.MAML(nn.Linear(30, 2), 0.1)
    adapter = ro.AdversarialAdapter(maml, F.cross_entropy)
    optimizer = ro.SharpnessMetaOptimizer(torch.optim.Adam(maml.parameters(), lr))
    options = {key: partial(value, maml.module) for key, value in options.items()}
    options = {"draw": lambda _: random_tasks(), **options}
    return maml.module, optimizer, ro.meta_train(adapter, optimizer, steps=steps, **options)


@pytest.mark.parametrize("best", range(3), ids=["first", "live", "averaged"])
def test_the_weights_that_validate_best_are_kept(best):
    seen = []

    def validate(model):
        seen.append(model.weight.detach().clone())
        return [len(seen) - 1 == best]

    model, _, _ = trained(5, validate=validate)
    assert [torch.equal(model.weight, w) for w in seen] == [i == best for i in range(3)]


@pytest.mark.parametrize("is_settled", [True, False])
def test_without_validation_the_average_is_kept_unless_it_lags(is_settled):
    def draw(_, step):
        tasks = random_tasks(16)
        learnable = torch.zeros_like(tasks.query_y)
        return tasks if is_settled else replace(tasks, query_y=learnable)

    model, optimizer, _ = trained(*(60, 0.3) if is_settled else (20, 0.05), draw=draw)
    kept = model.weight.detach().clone()
    with optimizer.averaged():
        assert torch.equal(model.weight, kept) == is_settled


@pytest.mark.parametrize("overfits", [True, False])
def test_held_out_tasks_steer_the_optimizer_and_the_log_has_the_radius(overfits):
    few = random_tasks()
    _, optimizer, log = trained(
        50,
        draw=lambda *_: few if overfits else random_tasks(),
        held_out=lambda *_: random_tasks(),
    )
    assert (log[-1]["radius"] > 0) == (optimizer.probability == 1) == overfits


def test_the_class_mean_is_reported_on_the_methods_episodes():
    class Identity:
        def prepare(self, data):
            return None

        def build(self, inputs, outputs):
            return nn.Identity()

    labels = torch.arange(200) % 10
    data = torch.randn(10, 4)[labels] + torch.randn(200, 4), labels
    proto = ro.Method(learner=partial(ro.ProtoNet, metric="cosine"), training=ro.Training(steps=0))
    report = ro.compare(data, Identity(), ro.Episodes(), {"proto": proto}, episodes=60)
    assert (report.baselines["class mean"] == report.scores["proto"]["accuracy"]).all()
    assert "class mean" in str(report)
    assert json.loads(report.to_json())["baselines"][0]["gain"] == 0


def test_intervals_count_splits_as_the_samples():
    scores = torch.rand(5, 40).double().numpy()
    low, high = stats.ttest_1samp(scores.mean(axis=1), 0).confidence_interval()
    assert ro.interval(scores) == pytest.approx(((low + high) / 2, (high - low) / 2))


@pytest.mark.parametrize(
    ("width", "variable", "threads"), [(4, None, 1), (4, "2", 2), (10**5, None, 2)]
)
def test_small_work_runs_on_one_thread_unless_the_user_says(monkeypatch, width, variable, threads):
    for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.setenv(name, variable) if variable else monkeypatch.delenv(name, raising=False)
    backbone = SimpleNamespace(
        prepare=lambda _: None,
        build=lambda _, ways: nn.Sequential(nn.Linear(4, width), nn.Linear(width, ways)),
    )
    method = ro.Method(learner=partial(ro.MAML, lr=0.0), training=ro.Training(steps=0))
    measures = {"threads": lambda _, tasks: torch.full((len(tasks),), torch.get_num_threads())}
    data = torch.randn(100, 4), torch.arange(100) % 10
    try:
        torch.set_num_threads(2)
        report = ro.compare(
            data, backbone, ro.Episodes(), {"": method}, episodes=1, measures=measures
        )
        assert (report.scores[""]["threads"].item(), torch.get_num_threads()) == (threads, 2)
    finally:
        torch.set_num_threads(1)
