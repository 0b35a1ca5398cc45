"""Answers derived without robustopt's rule: the paper's equations as a plain per-task loop."""

import torch
import torch.nn.functional as F

import robustopt as ro


def random_tasks(tasks=3, support=4, query=6, shape=(30,), ways=2):
    return ro.Tasks(
        torch.randn(tasks, support, *shape),
        torch.arange(support).remainder(ways).repeat(tasks, 1),
        torch.randn(tasks, query, *shape),
        torch.randint(ways, (tasks, query)),
    )


def slope(model, x, y):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(model(x), y, reduction="sum"), x)[0]


def wasserstein(model, x, y):
    """Eq. 11 with robustopt's default units and limit."""
    unit, shift = x.norm(dim=1).max(), torch.zeros_like(x)
    for _ in range(3):
        shift = shift + 0.1 * (unit**2 * slope(model, x + shift, y) - 2 * 0.76 * shift)
    return shift * (0.25 * unit / shift.norm(dim=1, keepdim=True)).clamp(max=1)


def l2_ball(model, x, y):
    radius, shift = 0.05 * x.norm(dim=1, keepdim=True), torch.zeros_like(x)
    for _ in range(3):
        shift = shift + radius * 2.5 / 3 * F.normalize(slope(model, x + shift, y), eps=1e-300)
        shift = F.normalize(shift, eps=1e-300) * shift.norm(dim=1, keepdim=True).minimum(radius)
    return shift


def loop_loss(learner, tasks, steps, attack=None, mu1=0.0, mu2=1.0, loss=F.cross_entropy):
    """Return the mean query loss of a learner that has clone() and adapt()."""
    total = 0
    for support_x, support_y, query_x, query_y in tasks:
        clone = learner.clone()
        for _ in range(steps):
            value = loss(run(clone, support_x), support_y)
            if mu1:
                pairs = zip(clone.module.parameters(), learner.module.parameters(), strict=True)
                value = value + mu1 * sum((phi - theta).square().sum() for phi, theta in pairs)
            clone.adapt(value)
            if attack:
                shifted = support_x + attack(clone, support_x, support_y)
                clone.adapt(mu2 * loss(clone(shifted), support_y))
        total = total + loss(run(clone, query_x), query_y)
    return total / len(tasks)


def run(model, x):
    return model(*x) if isinstance(x, tuple) else model(x)


def gradient(module, backward):
    """Return what a call leaves in ``.grad``, as one vector."""
    module.zero_grad()
    backward()
    slopes = [torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters()]
    module.zero_grad()
    return torch.cat([each.flatten() for each in slopes])


def assert_is_derivative(module, slopes, value):
    """Compare a gradient with central differences of ``value()`` along a random direction."""
    weights = list(module.parameters())
    direction = [torch.randn_like(weight) * weight.requires_grad for weight in weights]

    def at(distance):
        saved = [weight.detach().clone() for weight in weights]
        for weight, step in zip(weights, direction, strict=True):
            weight.data.add_(step, alpha=distance)
        result = value().item()
        for weight, original in zip(weights, saved, strict=True):
            weight.data.copy_(original)
        return result

    claimed = slopes @ torch.cat([step.flatten() for step in direction])
    assert claimed.abs() > 1e-6
    torch.testing.assert_close(claimed.item(), (at(1e-6) - at(-1e-6)) / 2e-6, rtol=1e-5, atol=1e-8)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)
