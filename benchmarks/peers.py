"""The same second-order meta-gradient, as users of other libraries write it."""

import higher
import learn2learn as l2l
import torch
import torchopt
from torch.func import functional_call, grad, vmap


def wasserstein(slope, x):
    """Return robustopt's default shift: three ascent steps in units of the longest sample."""
    unit = x.flatten(1).norm(dim=1).max()
    shift = 0.1 * unit**2 * slope(x)
    for _ in range(2):
        shift = (1 - 2 * 0.1 * 0.76) * shift + 0.1 * unit**2 * slope(x + shift)
    length = shift.flatten(1).norm(dim=1).clamp_min(1e-30)
    return shift * (0.25 * unit / length).clamp(max=1).view(-1, *[1] * (x.ndim - 1))


def adapt(work, model, update, x, y):
    """Adapt a model to one support set with ``update(loss)``."""

    def slope(value):
        value = value.detach().requires_grad_()
        return torch.autograd.grad(work.loss(model(value), y) * len(y), value)[0]

    for _ in range(work.steps):
        update(work.loss(model(x), y))
        if work.attacked:
            update(work.loss(model(x + wasserstein(slope, x)), y))


def _task(work, model, update, task):
    """Add one task's share of the meta-gradient."""
    adapt(work, model, update, task.support_x, task.support_y)
    (work.loss(model(task.query_x), task.query_y) / len(work.tasks)).backward()


def learn2learn_loop(work):
    maml, tasks = l2l.algorithms.MAML(work.model, work.lr), list(work.tasks)

    def run():
        for task in tasks:
            learner = maml.clone()
            _task(work, learner, learner.adapt, task)

    return run


def higher_loop(work):
    inner, tasks = torch.optim.SGD(work.model.parameters(), work.lr), list(work.tasks)

    def run():
        for task in tasks:
            with higher.innerloop_ctx(work.model, inner, copy_initial_weights=False) as (fast, sgd):
                _task(work, fast, sgd.step, task)

    return run


def torchopt_loop(work):
    inner, tasks = torchopt.MetaSGD(work.model, work.lr), list(work.tasks)

    def run():
        for task in tasks:
            prior = torchopt.extract_state_dict(work.model, by="reference")
            _task(work, work.model, inner.step, task)
            torchopt.recover_state_dict(work.model, prior)

    return run


def vmap_grad(work):
    def loss(weights, x, y):
        return work.loss(functional_call(work.model, weights, x), y)

    def update(weights, x, y):
        slopes = grad(loss)(weights, x, y)
        return {name: weights[name] - work.lr * slopes[name] for name in weights}

    def task(weights, x, y, query_x, query_y):
        for _ in range(work.steps):
            weights = update(weights, x, y)
            if work.attacked:
                with torch.no_grad():
                    shift = wasserstein(lambda v, w=weights: grad(loss, 1)(w, v, y) * len(y), x)
                weights = update(weights, x + shift.detach(), y)
        return loss(weights, query_x, query_y)

    def run():
        weights, tasks = dict(work.model.named_parameters()), work.tasks
        batch = tasks.support_x, tasks.support_y, tasks.query_x, tasks.query_y
        vmap(task, (None, 0, 0, 0, 0))(weights, *batch).mean().backward()

    return run


PEERS = {
    "learn2learn": learn2learn_loop,
    "higher": higher_loop,
    "TorchOpt": torchopt_loop,
    "vmap(grad)": vmap_grad,
}
