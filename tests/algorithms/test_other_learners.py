from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch import nn

import robustopt as ro
from reference import assert_is_derivative, close, gradient, random_tasks

pytestmark = pytest.mark.usefixtures("float64")
PATHS = ["loop", "stacked"]


def body(width=6):
    return nn.Sequential(
        nn.Linear(30, width), nn.BatchNorm1d(width, track_running_stats=False), nn.Tanh()
    )


LEARNERS = {
    "ProtoNet": lambda: ro.ProtoNet(body()),
    "Proto-MAML": lambda: ro.ProtoNet(body(), metric="cosine", lr=0.1),
    "ridge": lambda: ro.RidgeHead(body()),
    "narrow ridge": lambda: ro.RidgeHead(body(3), ways=2),
    "MAML++": lambda: ro.MAMLPlusPlus(body(2), 0.1, steps=2),
}


def plain(learner, path, loss=F.cross_entropy, **settings):
    return ro.AdversarialAdapter(learner, loss, adversary=None, path=path, **settings)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("ways", [2, 4])
def test_protonet_scores_by_the_distance_to_the_class_means(path, ways):
    encoder, tasks = body(), random_tasks(support=8, ways=ways)
    for outputs, (x, y, query_x, _) in zip(
        plain(ro.ProtoNet(encoder), path).predict(tasks), tasks, strict=True
    ):
        means = torch.stack([encoder(x)[y == label].mean(0) for label in range(ways)])
        close(outputs, -torch.cdist(encoder(query_x), means).square())


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("samples", [4, 9])
def test_the_ridge_head_is_ridge_regression(path, samples):
    x, y = torch.randn(3, samples, 6), torch.randn(3, samples, 2)
    outputs = plain(ro.RidgeHead(nn.Identity(), penalty=0.5), path, F.mse_loss).predict(
        ro.Tasks(x, y, x + 1)
    )
    close(outputs[1].numpy(), Ridge(0.5, fit_intercept=False).fit(x[1], y[1]).predict(x[1] + 1))


@pytest.mark.parametrize("path", PATHS)
def test_maml_plus_plus_has_a_rate_for_each_step_and_layer_and_a_loss_after_each_step(path):
    learner, tasks, shares = (
        ro.MAMLPlusPlus(nn.Linear(30, 2), 0.1, steps=2),
        random_tasks(),
        (0.2, 0.3, 0.5),
    )
    learner.rates.data = torch.tensor([[0.1, 0.2], [0.05, 0.4]])

    def by_hand():
        for x, y, query_x, query_y in tasks:
            weights, total = list(learner.module.parameters()), 0
            for share, rates in zip(shares, learner.rates[[0, 1, 1]], strict=True):
                slopes = torch.autograd.grad(
                    F.cross_entropy(F.linear(x, *weights), y), weights, create_graph=True
                )
                weights = [w - r * s for w, r, s in zip(weights, rates, slopes, strict=True)]
                total = total + share * F.cross_entropy(F.linear(query_x, *weights), query_y)
            (total / 3).backward()

    adapter = plain(learner, path, steps=3, step_weights=shares, memory=1e-6)
    close(gradient(learner, lambda: adapter.backward(tasks)), gradient(learner, by_hand))


@pytest.mark.parametrize("name", LEARNERS)
def test_the_batched_gradient_is_exact_with_and_without_the_adversary(name):
    learner, tasks = LEARNERS[name](), random_tasks(4)
    adapter = plain(learner, "stacked", steps=2)
    assert_is_derivative(
        learner,
        gradient(learner, lambda: adapter.backward(tasks)),
        lambda: adapter.meta_loss(tasks),
    )
    attacked = [ro.AdversarialAdapter(learner, F.cross_entropy, steps=2, path=p) for p in PATHS]
    close(*(gradient(learner, lambda a=a: a.backward(tasks)) for a in attacked))


@pytest.mark.parametrize("name", LEARNERS)
def test_it_trains_under_both_wrappers_and_exports(name):
    robust, tasks = ro.AdversarialAdapter(LEARNERS[name](), F.cross_entropy), random_tasks(4)
    optimizer = ro.SharpnessMetaOptimizer(torch.optim.Adam(robust.parameters(), 0.02))
    losses = [optimizer.step(lambda: robust.backward(tasks)) for _ in range(20)]
    assert losses[-1] < 0.9 * losses[0]
    x, y, query_x, _ = next(iter(tasks))
    close(robust.clone().adapt_to(x, y).export()(query_x), robust.predict(tasks)[0])


@pytest.mark.parametrize("head", [ro.ProtoNet, partial(ro.ProtoNet, metric="cosine"), ro.RidgeHead])
def test_a_class_without_examples_is_never_predicted(head):
    robust = ro.AdversarialAdapter(head(nn.Identity()), F.cross_entropy)
    x, queries = torch.randn(2, 8), torch.randn(200, 8)
    gapped, plain = (robust.clone().adapt_to(x, torch.tensor(y)) for y in ([1, 3], [0, 1]))
    assert torch.equal(gapped(queries).argmax(1), 1 + 2 * plain(queries).argmax(1))
