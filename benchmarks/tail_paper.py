"""meta-tail2vec with all its updates, at the authors' inner rate and at a validated one."""

from pathlib import Path

import click

import robustopt as ro
import robustopt_tail as tail


def validated(problem, seed):
    method = tail.MetaTail2Vec().tuned(problem, seed)
    print(f"Seed {seed}: held-out heads prefer an inner rate of {method.inner_lr}.", flush=True)
    return method(problem, seed)


@click.command(cls=ro.Command, help=__doc__)
@click.argument("graphs", nargs=-1, required=True)
@click.option("--task", type=click.Choice(["classification", "links"]), default="classification")
@click.option("--seeds", default=3, show_default=True)
@click.option("--cache", type=Path, help="A folder that keeps the base embeddings.")
def main(graphs, task, seeds, cache):
    methods = {
        "Neighbour mean": tail.Additive(),
        "meta-tail2vec, rate 0.01": tail.MetaTail2Vec(),
        "meta-tail2vec, validated rate": validated,
    }
    for name in graphs:
        benchmark, base = tail.load_benchmark(name), tail.DeepWalk()
        report = tail.compare(benchmark, base, methods, task=task, seeds=range(seeds), cache=cache)
        print(f"{name}\n\n{tail.gains_table(report)}\n", flush=True)


if __name__ == "__main__":
    main()
