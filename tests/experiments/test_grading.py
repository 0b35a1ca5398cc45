"""An accuracy is right, or absent."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
from reference import random_tasks

WRONG = torch.arange(8) < 2
BITS, TOKENS = torch.arange(8) % 2, torch.arange(40).view(8, 5) * 7 % 3


def scores(labels):
    return 3.0 * F.one_hot(torch.where(WRONG[:, None], (labels + 1) % 3, labels), 3)


def signs():
    return (2.0 * BITS - 1) * torch.where(WRONG, -0.3, 0.3)


# In each layout, the first two of eight queries are wrong.
LAYOUTS = {
    "one logit": (
        signs()[:, None],
        BITS,
        lambda s, y: F.binary_cross_entropy_with_logits(s[:, 0], y.float()),
    ),
    "a probability": (signs().sigmoid(), BITS, lambda s, y: F.binary_cross_entropy(s, y.float())),
    "a fitted bit": (signs() + 0.5, BITS, lambda s, y: F.mse_loss(s, y.float())),
    "each token": (scores(TOKENS), TOKENS, lambda s, y: F.cross_entropy(s.mT, y)),
    "classes first": (scores(TOKENS).mT, TOKENS, F.cross_entropy),
    "the next token": (
        scores(TOKENS.roll(-1, 1)),
        TOKENS,
        lambda s, y: F.nll_loss(s[:, :-1].log_softmax(-1).flatten(0, 1), y[:, 1:].flatten()),
    ),
}


class Echo(nn.Linear):
    def forward(self, x):
        return x + 0 * self.bias


def echoed(x, y, loss):
    return ro.AdversarialAdapter(ro.MAML(Echo(1, 1), 0.0), loss), [(x, y, x, y)] * 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_shows_which_answers_are_right(layout):
    robust, tasks = echoed(*LAYOUTS[layout])
    with torch.inference_mode():
        found = ro.evaluate({"": robust}, tasks, {"attacked": ro.AttackedAccuracy(radius=0.01)})
    assert {key: value.mean() for key, value in found.scores[""].items()} == {
        "accuracy": 75,
        "attacked": 75,
    }


def test_counts_get_their_loss_and_the_users_metric_but_no_accuracy():
    robust, tasks = echoed(torch.rand(8), torch.arange(8), F.poisson_nll_loss)
    measures = {
        "own": lambda adapter, tasks: adapter.predict(tasks).mean(1),
        **ro.robustness_measures(),
    }
    found = ro.evaluate({"": robust}, tasks, measures).measures
    assert found[:2] == ["loss", "own"]
    assert all(name.startswith("sharpness") for name in found[2:])


def test_measures_are_the_same_in_inference_mode():
    robust = ro.AdversarialAdapter(ro.MAML(nn.Linear(30, 2), 0.1), F.cross_entropy)
    tasks, measures = random_tasks(8), ro.robustness_measures(shots=3)
    expected = ro.evaluate({"": robust}, tasks, measures).scores
    with torch.inference_mode():
        found = ro.evaluate({"": robust}, tasks.map_inputs(torch.clone), measures).scores
    torch.testing.assert_close(found, expected)
    robust.backward(tasks)


def test_each_channel_keeps_to_its_own_bounds():
    high = torch.tensor([0.1, 0.2, 0.3]).view(3, 1)
    robust, tasks = echoed(torch.zeros(2, 3, 4), torch.zeros(2), lambda s, _: s.sum())
    attack = ro.NormBall(radius=1, norm=torch.inf, scale=1.0, bounds=(-1.0, high))
    torch.testing.assert_close(robust.predict(tasks, attack=attack), high.expand(3, 2, 3, 4))


def test_a_report_shows_the_worst_tenth():
    values = torch.arange(100.0).view(2, 50).numpy()
    for measure, worst in ("accuracy", 4.5), ("loss", 94.5):
        report = ro.Report({"method": {measure: values}})
        assert report.results()[0]["worst_tenth"] == worst
        assert str(worst) in str(report)
