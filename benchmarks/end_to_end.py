"""Time one robust cell of Table I beside a learn2learn loop, from the graph to the accuracies."""

import copy
import time

import click
import learn2learn as l2l
import numpy as np
import torch

import robustopt as ro
from cells import configured
from meta_gradient import Work
from peers import adapt, learn2learn_loop
from timing import table


def with_learn2learn(config):
    """Train, select and test each class pair in turn. It is spared the sharpness-aware steps."""
    data, backbone = ro.build("datasets", config.dataset), ro.build("backbones", config.backbone)
    inputs, rng, training = backbone.prepare(data), np.random.default_rng(0), config.training

    def work(source, count):
        tasks = source(count, rng).map_inputs(inputs.__getitem__)
        return Work(model, tasks, config.adaptation["steps"], config.learner["lr"], attacked=True)

    def accuracy(source, count):
        job, right = work(source, count), []
        for x, y, query_x, query_y in job.tasks:
            learner = l2l.algorithms.MAML(model, job.lr, first_order=True).clone()
            adapt(job, learner, learner.adapt, x, y)
            right.append((learner(query_x).argmax(1) == query_y).float().mean().item())
        return 100 * np.mean(right)

    scores = []
    for split in ro.build("samplers", config.sampler).splits(data, rng):
        model, best = backbone.build(inputs, split.outputs), (-1, None)
        adam = torch.optim.Adam(model.parameters(), training.lr)
        for step in range(training.steps + 1):
            if step:
                adam.zero_grad()
                learn2learn_loop(work(split.train, training.tasks))()
                adam.step()
            if step % training.validate_every == 0:
                score = accuracy(split.validation, training.validation_tasks)
                best = max(best, (score, copy.deepcopy(model.state_dict())), key=lambda b: b[0])
        model.load_state_dict(best[1])
        scores.append(accuracy(split.test, config.episodes))
    return np.mean(scores)


def with_robustopt(config):
    return config.run(progress=False).results()[0]["accuracy"]


@click.command(help=__doc__)
@click.option("--dataset", default="citeseer", show_default=True)
@click.option("--steps", default=100, show_default=True, help="The paper takes 1,000.")
@click.option("--threads", default=1, show_default=True)
def main(dataset, steps, threads):
    torch.set_num_threads(threads)
    config = configured("reference", dataset, 1)
    config = config.replace(methods=["robust"], training=config.training.replace(steps=steps))
    with_robustopt(config.replace(training=config.training.replace(steps=1)))  # Loads the modules.
    rows = []
    for name, run in ("learn2learn", with_learn2learn), ("robustopt", with_robustopt):
        start = time.perf_counter()
        accuracy = run(config)
        rows.append((name, time.perf_counter() - start, accuracy))
    cells = [(name, f"{t:.1f}", f"{rows[0][1] / t:.1f}x", f"{a:.1f}") for name, t, a in rows]
    table(["", "Seconds", "Speed", "Accuracy"], cells)


if __name__ == "__main__":
    main()
