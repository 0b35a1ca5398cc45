"""Scripts in the shape of learn2learn's examples. With the wrappers off, a port equals each."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
from reference import close, random_tasks

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.parametrize("interface", ["adapt", "adapt_to", "batched"]),
]


def plain_script(maml, loss, batches, features=None):
    features = features or nn.Identity()
    optimizer = torch.optim.Adam([*maml.parameters(), *features.parameters()], 0.01)
    for tasks in batches:
        optimizer.zero_grad()
        for x, y, query_x, query_y in tasks:
            learner, x = maml.clone(), features(x)
            for _ in range(2):
                learner.adapt(loss(learner(x), y))
            (loss(learner(features(query_x)), query_y) / len(tasks)).backward()
        optimizer.step()
        yield


def ported_script(maml, loss, batches, features, interface):
    maml, features = (
        ro.AdversarialAdapter(maml, loss, steps=2, adversary=None),
        features or nn.Identity(),
    )
    adam = torch.optim.Adam([*maml.parameters(), *features.parameters()], 0.01)
    optimizer = ro.SharpnessMetaOptimizer(adam, probability=0)
    for tasks in batches:
        optimizer.zero_grad()
        if interface == "batched":
            optimizer.step(lambda tasks=tasks: maml.backward(tasks.map_inputs(features)))
        else:
            for x, y, query_x, query_y in optimizer.replay(tasks):
                learner, x = maml.clone(), features(x)
                for _ in range(2 * (interface == "adapt")):
                    learner.adapt(loss(learner(x), y))
                if interface == "adapt_to":
                    learner.adapt_to(x, y)
                (learner.meta_loss(features(query_x), query_y) / len(tasks)).backward()
            optimizer.step()
        yield


def assert_in_step(maml, loss, batches, interface, features=None):
    original = nn.ModuleList([maml, features])
    port = copy.deepcopy(original)
    scripts = (
        plain_script(maml, loss, batches, features),
        ported_script(port[0], loss, batches, port[1], interface),
    )
    for _ in zip(*scripts, strict=True):
        # Adam magnifies the rounding in a gradient that is zero in theory.
        torch.testing.assert_close(port.state_dict(), original.state_dict(), rtol=1e-6, atol=1e-6)


def test_sine(l2l, interface):
    model = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 1))
    batches = [ro.Tasks(x, x.sin(), q, q.sin()) for x, q in torch.randn(3, 2, 4, 10, 1)]
    assert_in_step(l2l.algorithms.MAML(model, 0.01), nn.MSELoss(), batches, interface)


@pytest.mark.parametrize("name", ["OmniglotFC", "OmniglotCNN"])
def test_omniglot(l2l, interface, name):
    sizes = (784, 5, [32, 16]) if name == "OmniglotFC" else (5, 4)
    maml = l2l.algorithms.MAML(getattr(l2l.vision.models, name)(*sizes), 0.05)
    batches = [random_tasks(4, 5, 5, (1, 28, 28), 5) for _ in range(3)]
    assert_in_step(maml, nn.CrossEntropyLoss(), batches, interface)


def test_anil(l2l, interface):
    head, features = (
        l2l.algorithms.MAML(nn.Linear(8, 2), 0.1),
        nn.Sequential(nn.Linear(30, 8), nn.Tanh()),
    )
    assert_in_step(head, F.cross_entropy, [random_tasks() for _ in range(3)], interface, features)


def test_reptile_with_validation_between_the_steps(interface):
    model, state = nn.Sequential(nn.Linear(30, 4), nn.Tanh(), nn.Linear(4, 2)), None
    reptile = ro.Reptile(copy.deepcopy(model), 0.01, optimizer=torch.optim.Adam, carry_state=True)
    port = ro.AdversarialAdapter(reptile, F.cross_entropy, steps=2, adversary=None)
    optimizer = ro.SharpnessMetaOptimizer(torch.optim.SGD(port.parameters(), 0.5), probability=0)
    for tasks in (random_tasks() for _ in range(3)):
        ends = []
        for x, y, _, _ in tasks:
            learner = copy.deepcopy(model)
            adam = torch.optim.Adam(learner.parameters(), 0.01)
            adam.load_state_dict(state or adam.state_dict())
            for _ in range(2):
                adam.zero_grad()
                F.cross_entropy(learner(x), y).backward()
                adam.step()
            state = adam.state_dict()
            ends.append(learner.state_dict())
        model.load_state_dict(
            {k: w.lerp(sum(e[k] for e in ends) / 3, 0.5) for k, w in model.state_dict().items()}
        )

        optimizer.zero_grad()
        if interface == "adapt_to":
            for x, y, _, _ in tasks:
                (port.clone().adapt_to(x, y).meta_loss() / 3).backward()
        else:
            port.backward(tasks) if interface == "batched" else port.meta_loss(tasks).backward()
        optimizer.step()
        close(reptile.module.state_dict(), model.state_dict())
        port.meta_loss(random_tasks())
        port.clone().adapt_to(*next(iter(random_tasks()))[:2]).meta_loss()
