"""The same second-order meta-gradient, as users of other libraries write it."""

from functools import partial

import higher
import learn2learn as l2l
import torch
import torchopt
from torch.func import functional_call, grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

import robustopt as ro

# The fused attention kernels have no second derivative.
math_attention = partial(sdpa_kernel, SDPBackend.MATH)


def _lengths(x):
    return x.flatten(1).norm(dim=1).clamp_min(1e-30).view(-1, *[1] * (x.ndim - 1))


def wasserstein(slope, x):
    """Return the shift of three ascent steps, in units of the longest sample."""
    unit = x.flatten(1).norm(dim=1).max()
    shift = 0.1 * unit**2 * slope(x)
    for _ in range(2):
        shift = (1 - 2 * 0.1 * 0.76) * shift + 0.1 * unit**2 * slope(x + shift)
    return shift * (0.25 * unit / _lengths(shift)).clamp(max=1)


def l2_step(slope, x):
    """Return the shift of one step uphill, a tenth as long as each sample."""
    direction = slope(x)
    return 0.1 * _lengths(x) * direction / _lengths(direction)


ATTACKS = {ro.Wasserstein: wasserstein, ro.NormBall: l2_step, ro.GradientStep: l2_step}


def call(model, x):
    return model(**x) if isinstance(x, dict) else model(x)


def attacked(work, model, x, y):
    """Return the inputs after the work's attack. Tokens give way to their shifted vectors."""

    def inputs(value):
        if work.attack_layer is None:
            return value
        return {"inputs_embeds": value, "attention_mask": x["attention_mask"]}

    def slope(value):
        value = value.detach().requires_grad_()
        return torch.autograd.grad(work.loss(model(inputs(value)), y) * len(y), value)[0]

    clean = work.model.get_submodule(work.attack_layer)(x["input_ids"]) if work.attack_layer else x
    return inputs(clean + ATTACKS[type(work.adversary)](slope, clean))


def adapt(work, model, update, x, y):
    """Adapt a model to one support set with ``update(loss)``."""
    for _ in range(work.steps):
        update(work.loss(model(x), y))
        if work.attacked:
            update(work.loss(model(attacked(work, model, x, y)), y))


def _task(work, model, update, task):
    """Add one task's share of the meta-gradient."""
    support_x, support_y, x, y = task
    adapt(work, model, update, support_x, support_y)
    loss = work.loss(model(x), y)
    if work.queries_attacked:
        loss = (loss + work.loss(model(attacked(work, model, x, y)), y)) / 2
    (loss / len(work.tasks)).backward()


def learn2learn_maml(work):
    frozen = not all(weight.requires_grad for weight in work.model.parameters())
    return l2l.algorithms.MAML(work.model, work.lr, allow_nograd=frozen)


def learn2learn_loop(work):
    if work.head_only:
        return _head_loop(work)
    maml, tasks = learn2learn_maml(work), list(work.tasks)

    def run():
        with math_attention():
            for task in tasks:
                learner = maml.clone()
                _task(work, partial(call, learner), learner.adapt, task)

    return run


def _head_loop(work):
    """Clone only the head, and embed each clean set once."""
    maml, tasks = l2l.algorithms.MAML(work.model.classifier, work.lr), list(work.tasks)
    embed = partial(call, work.model.features)

    def one(task):
        head, support = maml.clone(), embed(task.support_x)
        _task(work, lambda x: head(support if x is task.support_x else embed(x)), head.adapt, task)

    def run():
        for task in tasks:
            one(task)

    return run


def higher_loop(work):
    inner, tasks = torch.optim.SGD(work.model.parameters(), work.lr), list(work.tasks)
    unrolled = partial(higher.innerloop_ctx, work.model, inner, copy_initial_weights=False)

    def run():
        with math_attention():
            for task in tasks:
                with unrolled() as (fast, sgd):
                    _task(work, fast, sgd.step, task)

    return run


def torchopt_loop(work):
    inner, tasks = torchopt.MetaSGD(work.model, work.lr), list(work.tasks)

    def run():
        with math_attention():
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

    def shifted(weights, x, y):
        with torch.no_grad():
            shift = ATTACKS[type(work.adversary)](
                lambda v: grad(loss, 1)(weights, v, y) * len(y), x
            )
        return x + shift.detach()

    def task(weights, x, y, query_x, query_y):
        for _ in range(work.steps):
            weights = update(weights, x, y)
            if work.attacked:
                weights = update(weights, shifted(weights, x, y), y)
        clean = loss(weights, query_x, query_y)
        if not work.queries_attacked:
            return clean
        return (clean + loss(weights, shifted(weights, query_x, query_y), query_y)) / 2

    def run():
        weights, tasks = dict(work.model.named_parameters()), work.tasks
        batch = tasks.support_x, tasks.support_y, tasks.query_x, tasks.query_y
        with math_attention():
            vmap(task, (None, 0, 0, 0, 0))(weights, *batch).mean().backward()

    return run


PEERS = {
    "learn2learn": learn2learn_loop,
    "higher": higher_loop,
    "TorchOpt": torchopt_loop,
    "vmap(grad)": vmap_grad,
}


def covers(peer, work):
    """Say whether the peer, as written here, can do the work."""
    if peer == "learn2learn":
        return True
    # vmap refuses BatchNorm's writes to its running statistics.
    tracked = any(getattr(layer, "track_running_stats", False) for layer in work.model.modules())
    return not (work.head_only or work.attack_layer or (tracked and peer == "vmap(grad)"))
