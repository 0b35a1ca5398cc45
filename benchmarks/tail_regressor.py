"""Does a meta-trained regressor beat ridge regression from features and neighbours to vectors?

The ridge is the default method's. The rival sees the same features, a node's own and its
neighbours', and corrects the ridge's prediction with a `RidgeHead` that is solved on the errors at
up to five neighbours. Heads meta-train it, and held-out heads choose the step to keep.
"""

from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
import robustopt_tail as tail
from robustopt_tail import neighbours
from robustopt_tail.features import FeatureMap
from robustopt_tail.geometry import unit
from robustopt_tail.smoothing.placement import Smoothing

STEPS, TASKS, SUPPORT = 200, 16, 5


def corrections(problem, inputs, errors, seed):
    rng, (rest, held) = np.random.default_rng(seed), problem.divided_heads(np.random.default_rng(0))
    x, y = (F.pad(torch.from_numpy(rows).float(), (0, 0, 0, 1)) for rows in (inputs, errors))

    def tasks(nodes):
        support = neighbours.sample(problem.links, nodes, SUPPORT, rng)
        return ro.Tasks(x[support], y[support], x[nodes, None], y[nodes, None])

    with ro.seeded(seed):
        body = nn.Sequential(nn.Linear(x.shape[1], 64, bias=False), nn.Tanh())
        adapter = ro.AdversarialAdapter(ro.RidgeHead(body, scale=0.3), F.mse_loss, adversary=None)
        validation = tasks(held)
        ro.meta_train(
            adapter,
            ro.SharpnessMetaOptimizer(
                torch.optim.Adam(adapter.parameters(), 0.01), probability=0, average=False
            ),
            lambda _: tasks(rng.choice(rest, TASKS)),
            steps=STEPS,
            validate=lambda: [-F.mse_loss(adapter.predict(validation), validation.query_y).item()],
        )
    return adapter.predict(tasks(problem.tails))[:, 0].numpy()


def regressor(meta):
    def method(problem, seed):
        standard, centre, radius = problem.standardised()
        features, predicted = FeatureMap.fit(standard, seed)
        if meta:
            own = features.reduced(problem.features)
            near = neighbours.averaging(problem.links) @ own
            errors = unit(standard.x) - predicted
            predicted[problem.tails] += corrections(standard, np.c_[own, near], errors, seed)
        return centre + radius * Smoothing.fit(standard, predicted, features.weight, None)[1]

    return method


@click.command(cls=ro.Command, help=__doc__)
@click.option("--seeds", default=3, show_default=True)
@click.option("--cache", type=Path, help="A folder that keeps the base embeddings.")
def main(seeds, cache):
    methods = {"Ridge": regressor(meta=False), "Meta-trained": regressor(meta=True)}
    for name in "cora", "citeseer":
        benchmark, base = tail.load_benchmark(name), tail.DeepWalk()
        report = tail.compare(
            benchmark, base, methods, features=True, seeds=range(seeds), cache=cache
        )
        print(f"{name}\n\n{tail.gains_table(report, rival='Meta-trained')}\n", flush=True)


if __name__ == "__main__":
    main()
