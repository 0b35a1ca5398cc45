"""Draw Email's SDNE embeddings before and after refinement, as the meta-tail2vec slides do."""

from pathlib import Path

import click

import robustopt as ro
import robustopt_tail as tail


@click.command(cls=ro.Command, help=__doc__)
@click.argument("out", type=Path)
@click.option("--faithful", is_flag=True, help="Refine by meta-tail2vec, not by the default.")
def main(out: Path, faithful: bool) -> None:
    graph = tail.load_benchmark("email").graph
    before = tail.SDNE()(graph)
    after = tail.refine(graph, before, method=tail.MetaTail2Vec() if faithful else None)
    tail.plot_refinement(graph, before, after, out)


if __name__ == "__main__":
    main()
