"""The default refiner beside the base, the neighbour mean and PageRank, on DeepWalk vectors."""

from pathlib import Path

import click

import robustopt as ro
import robustopt_tail as tail

GRAPHS = "wiki", "email", "dblp", "blogcatalog-multilabel"


@click.command(cls=ro.Command, help=__doc__)
@click.argument("graphs", nargs=-1, type=click.Choice(GRAPHS))
@click.option("--seeds", default=5, show_default=True)
@click.option("--negatives", default=0, help="Train DeepWalk with negative sampling.")
@click.option("--cache", type=Path, help="A folder that keeps the base embeddings.")
def main(graphs, seeds, negatives, cache):
    base = tail.DeepWalk(negatives=negatives)
    for name in graphs or GRAPHS:
        benchmark, reports = tail.load_benchmark(name), []
        for task in ["classification"] + ["links"] * (benchmark.test is not None):
            methods = {
                "Neighbour mean": tail.Additive(),
                "PageRank": tail.PageRank(),
                "Default": tail.MetaPooling(objective=task),
                "Default, not adapted": tail.MetaPooling(objective=task, adapt=False),
                "Default, not trained": tail.MetaPooling(objective=task, adapt=False, steps=0),
            }
            reports.append(
                tail.compare(benchmark, base, methods, task=task, seeds=range(seeds), cache=cache)
            )
        print(f"{name}\n\n{tail.gains_table(*reports, rival='Default')}\n", flush=True)


if __name__ == "__main__":
    main()
