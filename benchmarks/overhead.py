"""What the optimizer and the audits add to 200 updates of a model that does not overfit."""

import copy
import time
from statistics import median
from unittest.mock import patch

import click
import torch

import robustopt as ro
from robustopt.engine.audit import is_due
from timing import table
from works import conv4, meta_sgc, regression, two_layers

WORKS = {
    "Sine MLP, 16 tasks, 1 step": lambda: regression(16, (1, 40, 40, 1), 10, 10, 1),
    "Meta-SGC, 5 tasks": lambda: meta_sgc(5, False),
    "Two layers as a class, 32 tasks": lambda: two_layers(sequential=False),
    "Conv4, 4 tasks": lambda: conv4(4),
}


def seconds(work, audits, wraps, validates):
    """Train on one batch, whose loss also stands for that on held-out tasks: there is no gap."""
    maml = ro.MAML(copy.deepcopy(work.model), work.lr)
    robust = ro.AdversarialAdapter(maml, work.loss, steps=work.steps, adversary=None)
    optimizer = torch.optim.Adam(maml.parameters())
    optimizer = ro.SharpnessMetaOptimizer(optimizer) if wraps else optimizer
    start = time.perf_counter()
    with patch("robustopt.engine.plan.is_due", is_due if audits else lambda _: False):
        for step in range(200):
            optimizer.zero_grad()
            loss = optimizer.step(lambda: robust.backward(work.tasks))
            if wraps and step % 10 == 0:
                with torch.no_grad():
                    optimizer.observe(loss, robust.meta_loss(work.tasks) if validates else loss)
    return time.perf_counter() - start


def row(name, repeats):
    with ro.seeded(0):
        work = WORKS[name]()
    ways = (0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1)
    runs = [[seconds(work, *way) for way in ways] for _ in range(repeats)]
    pairs = (1, 0), (2, 1), (3, 1)
    shares = (f"{median(run[a] / run[b] - 1 for run in runs):+.0%}" for a, b in pairs)
    return name, f"{5 * median(run[1] for run in runs):.1f}", *shares


@click.command(help=__doc__)
@click.option("--repeats", default=3, show_default=True)
def main(repeats):
    torch.set_num_threads(1)
    titles = ["Work", "An update under Adam, ms", "Audits", "Optimizer", "With validation"]
    table(titles, (row(name, repeats) for name in WORKS))


if __name__ == "__main__":
    main()
