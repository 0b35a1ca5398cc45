"""The meta-tail2vec slides' tables for Wiki and Email: every method, on classes and on links."""

from pathlib import Path

import click

import robustopt as ro
import robustopt_tail as tail

BASES = {"deepwalk": tail.DeepWalk(), "graphsage": tail.GraphSAGE()}
BASELINES: dict[str, tail.Method] = {
    "Additive": tail.Additive(),
    "Additive-2": tail.Additive(hops=2),
    "A la carte": tail.ALaCarte(),
    "A la carte-2": tail.ALaCarte(hops=2),
    "Nonce2vec": tail.Nonce2Vec(),
    "Dropout": tail.Dropout(),
    "PageRank": tail.PageRank(),
}


@click.command(cls=ro.Command, help=__doc__, context_settings={"show_default": True})
@click.option("--graph", "graphs", multiple=True, default=["wiki", "email"])
@click.option("--base", "bases", type=click.Choice(list(BASES)), multiple=True, default=list(BASES))
@click.option("--seeds", type=click.IntRange(1), default=5)
@click.option("--steps", default=5000, help="Meta-updates of meta-tail2vec.")
@click.option("--cache", type=Path, help="A folder that keeps the base embeddings.")
def main(graphs: list[str], bases: list[str], seeds: int, steps: int, cache: Path | None) -> None:
    full = tail.MetaTail2Vec(inner_lr=0.01)  # The authors' rate.
    full = full.replace(training=full.training.replace(steps=steps))
    for base in bases:
        for graph in graphs:
            benchmark, reports = tail.load_benchmark(graph), []
            for task in "classification", "links":
                studied = (base, task) == ("deepwalk", "classification")
                methods = {
                    **BASELINES,
                    "meta-tail2vec": full,
                    **(full.ablations() if studied else {}),
                }
                report = tail.compare(
                    benchmark,
                    BASES[base],
                    {**methods, "Default": tail.Repair(objective=task)},
                    task=task,
                    other_bases={"Biased walk": BASES[base].replace(boost=2)},
                    seeds=range(seeds),
                    cache=cache,
                )
                reports.append(report)
            click.echo(f"{graph}, {base}\n\n{tail.gains_table(*reports, rival='Default')}\n")


if __name__ == "__main__":
    main()
