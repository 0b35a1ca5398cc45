"""Inner optimizers, implicit gradients, checkpointed steps, and losses that need the model."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector as vector
from torch.optim import SGD, Adam, AdamW

import robustopt as ro
from reference import assert_is_derivative, close, gradient, random_tasks
from robustopt.algorithms import segments

pytestmark = pytest.mark.usefixtures("float64")
PATHS = ["loop", "stacked"]
OPTIMIZERS = {
    "momentum": partial(SGD, momentum=0.9, dampening=0.2, weight_decay=0.1),
    "Nesterov": partial(SGD, momentum=0.8, nesterov=True),
    "Adam": partial(Adam, betas=(0.5, 0.9), weight_decay=0.1, eps=1e-3),
    "AdamW": partial(AdamW, eps=1e-3),
}


def perceptron(*middle):
    return nn.Sequential(nn.Linear(30, 4), *middle, nn.Tanh(), nn.Linear(4, 2))


def plain(learner, loss=F.cross_entropy, **settings):
    return ro.AdversarialAdapter(learner, loss, **{"steps": 3, "adversary": None, **settings})


def trained_by_torch(model, optimizer, clip, x, y):
    twin = copy.deepcopy(model)
    inner = optimizer(twin.parameters(), lr=0.05)
    for _ in range(3):
        inner.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), clip or torch.inf)
        inner.step()
    return twin


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("clip", [None, 0.3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_meta_gradient_is_the_derivative_of_torchs_own_steps(name, clip, path):
    model, tasks = perceptron(), random_tasks()

    def by_torch():
        each = [
            (trained_by_torch(model, OPTIMIZERS[name], clip, *task[:2]), task) for task in tasks
        ]
        return sum(F.cross_entropy(twin(t.query_x), t.query_y) for twin, t in each) / len(tasks)

    robust = plain(ro.MAML(model, 0.05, optimizer=OPTIMIZERS[name], clip=clip), path=path)
    close(robust.meta_loss(tasks), by_torch())
    assert_is_derivative(model, gradient(model, lambda: robust.backward(tasks)), by_torch)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_reptile_batches_its_optimizer(name):
    model, tasks = perceptron(), random_tasks(8)
    ends = [trained_by_torch(model, OPTIMIZERS[name], None, *task[:2]) for task in tasks]
    expected = vector(model.parameters()) - sum(vector(end.parameters()) for end in ends) / 8
    robust = plain(ro.Reptile(model, 0.05, optimizer=OPTIMIZERS[name]))
    assert robust.explain(tasks).kind == "stacked"
    close(gradient(model, lambda: robust.backward(tasks)), expected.detach())


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_adam_stays_finite_at_a_zero_gradient(dtype, path):
    model = perceptron(nn.ReLU()).to(dtype)
    tasks = random_tasks().map_inputs(lambda x: x.to(dtype) * (torch.arange(30) > 4))
    robust = plain(ro.MAML(model, 0.01, optimizer=Adam, clip=1.0), path=path)
    assert gradient(model, lambda: robust.backward(tasks)).isfinite().all()


@pytest.mark.parametrize("optimizer", [torch.optim.Adagrad, partial(Adam, amsgrad=True)])
def test_an_optimizer_that_is_not_written_out_is_refused(optimizer):
    with pytest.raises(ValueError, match="SGD, Adam"):
        ro.MAML(perceptron(), 0.1, optimizer=optimizer)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("adapted", [None, ["2"]])
def test_the_implicit_gradient_is_the_derivative_of_the_converged_loop(adapted, path):
    model, tasks = perceptron(), random_tasks().map_inputs(lambda x: x / 3)
    robust = plain(ro.IMAML(model, 0.15, penalty=4.0, adapted=adapted), steps=60, path=path)
    found = gradient(model, lambda: robust.backward(tasks))
    assert_is_derivative(model, found, torch.no_grad()(lambda: robust.meta_loss(tasks)))


def test_imaml_solves_ridge_regression_and_trains_under_both_wrappers():
    model, x, y = nn.Linear(3, 1, bias=False), torch.randn(8, 5, 3), torch.randn(8, 5, 1)
    tasks, imaml = ro.Tasks(x, y, x, y), ro.IMAML(model, 0.1, penalty=2.0)
    solved = torch.linalg.solve(x.mT @ x / 5 + torch.eye(3), x.mT @ y / 5 + model.weight.T)
    close(plain(imaml, F.mse_loss, steps=200).predict(tasks), (x @ solved).detach())
    found = []
    for path in PATHS:
        robust = ro.AdversarialAdapter(copy.deepcopy(imaml), F.mse_loss, steps=20, path=path)
        optimizer = ro.SharpnessMetaOptimizer(SGD(robust.parameters(), 0.2), probability=1)
        found.append([optimizer.step(partial(robust.backward, tasks)) for _ in range(5)])
    close(*found)
    assert found[0][-1] < found[0][0]


LONG = {
    "plain": lambda: ro.MAML(perceptron(), 0.02),
    "head": lambda: ro.MAML(perceptron(), nn.Parameter(torch.tensor(0.02)), adapted=["2"]),
    "Adam": lambda: ro.MAML(perceptron(), 0.01, optimizer=partial(Adam, eps=1e-3)),
    "rates": lambda: ro.MAMLPlusPlus(perceptron(), 0.02, 9),
    "BatchNorm": lambda: ro.MAML(perceptron(nn.BatchNorm1d(4)), 0.02),
    "dropout": lambda: ro.MAML(perceptron(nn.Dropout(0.2)), 0.02),
    "wide": lambda: ro.MAML(nn.Sequential(nn.Linear(30, 300), nn.Tanh(), nn.Linear(300, 2)), 0.01),
}


@pytest.mark.parametrize("path", [*PATHS, "span"])
@pytest.mark.parametrize("name", LONG)
def test_checkpointed_steps_change_no_gradient_and_no_buffer(name, path, monkeypatch):
    if path == "span" and name in ("head", "Adam", "wide"):
        pytest.skip("The span does not apply.")
    learner, tasks, found, calls = LONG[name](), random_tasks(1), [], []
    apply = segments._Segment.apply
    monkeypatch.setattr(segments._Segment, "apply", lambda *a: calls.append(1) or apply(*a))
    for memory in None, 1e-6:
        twin = copy.deepcopy(learner)
        robust = ro.AdversarialAdapter(twin, F.cross_entropy, steps=18, path=path, memory=memory)
        with ro.seeded(0):
            found.append((gradient(twin, partial(robust.backward, tasks)), twin.state_dict()))
        assert len(calls) == (5 if memory else 0)
    close(*found)


def penalised(model, x, y):
    return F.mse_loss(model(x), y) + 0.1 * sum(w.square().sum() for w in model.parameters())


def residual(model, x, y):
    x.requires_grad_()
    (first,) = torch.autograd.grad(u := model(x), x, torch.ones_like(u), create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    return (second[:, :1] + u * first[:, 1:] - y).square().mean() + model(torch.zeros(1, 2)).sum()


def waves(sizes):
    return [tuple(torch.randn(n, width) for n in pair for width in (2, 1)) for pair in sizes]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("sizes", [[(4, 3)] * 3, [(4, 3), (2, 5), (3, 3)]])
@pytest.mark.parametrize("function", [penalised, residual])
def test_a_model_loss_gets_the_adapted_model(l2l, function, sizes, path):
    model, tasks = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)), waves(sizes)
    losses, outputs = [], []
    for x, y, query_x, query_y in tasks:
        clone = l2l.algorithms.MAML(model, 0.1).clone()
        for _ in range(3):
            clone.adapt(function(clone, x.clone(), y))
        losses.append(function(clone, query_x.clone(), query_y))
        outputs.append(clone(query_x).detach())
    robust, losses = (
        plain(ro.MAML(model, 0.1), ro.ModelLoss(function), path=path),
        torch.stack(losses),
    )
    close(gradient(model, lambda: robust.backward(tasks)), gradient(model, losses.mean().backward))
    close(robust.predict(tasks), nn.utils.rnn.pad_sequence(outputs, batch_first=True))
    with torch.no_grad():
        close(robust.clone().adapt_to(*tasks[0][:2]).meta_loss(*tasks[0][2:]), losses[0])
        close(torch.tensor(ro.evaluate({"": robust}, tasks).scores[""]["loss"][0]), losses)


def test_a_model_loss_is_attacked_alike_on_both_paths_and_meta_trains():
    model, tasks = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)), waves([(4, 3)] * 3)
    loop, stacked = (
        ro.AdversarialAdapter(ro.MAML(model, 0.1), ro.ModelLoss(residual), path=p) for p in PATHS
    )
    close(*(gradient(model, partial(each.backward, tasks)) for each in (loop, stacked)))
    assert not torch.equal(loop.predict(tasks), loop.predict(tasks, attack=ro.NormBall()))
    optimizer = ro.SharpnessMetaOptimizer(Adam(model.parameters(), 0.01))
    log = ro.meta_train(
        stacked, optimizer, lambda _: tasks, held_out=lambda _: tasks, steps=20, validate_every=10
    )
    assert log[2]["loss"] < log[1]["loss"]
