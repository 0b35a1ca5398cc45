"""meta-tail2vec with all its updates, at the authors' inner rate and at a validated one."""

from functools import partial
from pathlib import Path

import click

import robustopt as ro
import robustopt_tail as tail

RATES = {}


def validated(problem, seed, **settings):
    """The two optimizers share one search for the rate."""
    if (key := (len(problem.x), seed)) not in RATES:
        RATES[key] = tail.MetaTail2Vec().tuned(problem, seed).inner_lr
        print(f"Seed {seed}: held-out heads prefer an inner rate of {RATES[key]}.", flush=True)
    return tail.MetaTail2Vec(inner_lr=RATES[key], **settings)(problem, seed)


@click.command(cls=ro.Command, help=__doc__)
@click.argument("graphs", nargs=-1, required=True)
@click.option("--task", type=click.Choice(["classification", "links"]), default="classification")
@click.option("--seeds", default=3, show_default=True)
@click.option("--cache", type=Path, help="A folder that keeps the base embeddings.")
def main(graphs, task, seeds, cache):
    methods = {
        "Neighbour mean": tail.Additive(),
        "meta-tail2vec, rate 0.01": tail.MetaTail2Vec(inner_lr=0.01),
        "meta-tail2vec, validated rate": validated,
        "The same, steered": partial(validated, sharpness={"probability": None, "average": True}),
    }
    for name in graphs:
        benchmark, base = tail.load_benchmark(name), tail.DeepWalk()
        report = tail.compare(benchmark, base, methods, task=task, seeds=range(seeds), cache=cache)
        print(f"{name}\n\n{tail.gains_table(report)}\n", flush=True)


if __name__ == "__main__":
    main()
