"""Robust Reptile on sine waves of random amplitude and phase."""

from functools import partial

import click
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro


def waves(count):
    amplitude, phase = 0.1 + 4.9 * torch.rand(count, 1, 1), torch.pi * torch.rand(count, 1, 1)
    x = 10 * torch.rand(2, count, 10, 1) - 5
    y = amplitude * torch.sin(x + phase)
    return ro.Tasks(x[0], y[0], x[1], y[1])


@click.command(cls=ro.Command, help=__doc__)
@click.option("--steps", default=1000, show_default=True, help="Meta-updates.")
def main(steps):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(1, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1)
    )
    adversary = ro.NormBall(radius=0.02, steps=1, scale=1.0)
    robust = ro.AdversarialAdapter(
        ro.Reptile(model, lr=0.01), F.mse_loss, steps=5, adversary=adversary
    )
    opt = ro.SharpnessMetaOptimizer(torch.optim.Adam(model.parameters(), lr=0.005))

    test = waves(200)
    print(f"test error before: {F.mse_loss(robust.predict(test), test.query_y):.3f}")
    for step in range(steps):
        loss = opt.step(partial(robust.backward, waves(25)))
        if step % 10 == 0:
            opt.observe(loss, robust.meta_loss(waves(25)))
    with opt.averaged():
        print(f"test error after: {F.mse_loss(robust.predict(test), test.query_y):.3f}")


if __name__ == "__main__":
    main()
