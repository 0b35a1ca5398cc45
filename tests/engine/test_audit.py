"""State in Python that a trace misses sends the tasks to the loop, and the gradient stays right."""

import functools
import itertools
import random
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
from reference import close, gradient, loop_loss, random_tasks
from robustopt.batching.factors import Small

pytestmark = pytest.mark.usefixtures("float64")


class Net(nn.Module):
    def __init__(self, middle, dropout=0.0):
        super().__init__()
        self.first, self.extra, self.last = nn.Linear(30, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.middle, self.dropout = middle, nn.Dropout(dropout)

    def forward(self, x):
        return self.last(self.dropout(self.middle(self, self.first(x).tanh())))


def wrap(middle, loss=F.cross_entropy, dropout=0.0, **settings):
    maml = ro.MAML(Net(middle, dropout), 0.1)
    return maml, ro.AdversarialAdapter(maml, loss, steps=2, adversary=None, **settings)


def assert_is_the_loop(maml, robust, tasks):
    expected = gradient(maml, lambda: loop_loss(maml, tasks, 2, loss=robust.loss).backward())
    close(gradient(maml, lambda: robust.backward(tasks)), expected)


@pytest.mark.filterwarnings("ignore:Tasks now run")
@pytest.mark.parametrize("kept", ["activations", "weight"])
@pytest.mark.parametrize("begins", [0, 5])
def test_a_penalty_that_forward_leaves_for_the_loss_is_trained(kept, begins):
    stash, tasks = {}, random_tasks(8)

    def middle(net, h):
        stash["kept"] = h if kept == "activations" else net.last.weight
        return h

    def loss(outputs, y):
        return F.cross_entropy(outputs, y) + (stash["kept"].square().mean() if is_on else 0)

    maml, robust = wrap(middle, loss)
    for call in range(40):
        is_on = call >= begins
        assert_is_the_loop(maml, robust, tasks[:4])


@pytest.mark.parametrize("source", ["generator", "counter"])
def test_a_branch_on_state_outside_the_model_is_found_at_the_first_call(source):
    rng, calls = random.Random(0), itertools.count()
    skips = (lambda: rng.random() < 0.15) if source == "generator" else (lambda: next(calls) > 20)
    _, robust = wrap(lambda net, h: h if skips() else net.extra(h))
    with pytest.warns(UserWarning, match="does not do the same in every pass"):
        robust.backward(random_tasks(16))
    assert {robust.explain(random_tasks(16)).kind for _ in range(5)} == {"loop"}


def test_a_decorated_loss_is_read_again():
    @functools.wraps(F.cross_entropy)
    def loss(outputs, y):
        return F.cross_entropy(outputs / temperature, y)

    maml, robust = wrap(lambda net, h: h, loss)
    for temperature in 1.0, 3.0:  # noqa: B007
        assert_is_the_loop(maml, robust, random_tasks(8))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("breaks", "found"), [(1, 1), (2, 16)])
def test_a_fault_of_the_batched_path_itself_is_found(monkeypatch, dropout, breaks, found):
    _, robust = wrap(lambda net, h: h, dropout=dropout)
    for call in range(1, found):
        if call == breaks:
            monkeypatch.setattr(Small, "stepped", lambda self, *_: self)
        robust.backward(random_tasks(8))
    monkeypatch.setattr(Small, "stepped", lambda self, *_: self)
    with pytest.warns(UserWarning, match="differed from the loop"):
        robust.backward(random_tasks(8))
    robust.steps = 3
    assert "differed" in robust.explain(random_tasks(8)).reason
    with pytest.raises(ValueError, match="differed"):
        robust.path = "stacked"
        robust.backward(random_tasks(8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_and_dropout_raise_no_alarm(dtype):
    for _ in range(20):
        _, robust = wrap(lambda net, h: net.extra(h).relu(), dropout=0.3)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            robust.to(dtype).backward(random_tasks(8).map_inputs(lambda x: x.to(dtype)))


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_another_thread_never_gets_a_random_number_twice(draw):
    drawn = []

    def middle(net, h):
        (thread := threading.Thread(target=lambda: drawn.append(draw()))).start()
        thread.join()
        return F.dropout(h)

    wrap(middle)[1].backward(random_tasks(8))
    assert len(drawn) == len(set(drawn)) > 1
