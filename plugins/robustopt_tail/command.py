"""``robustopt refine``. It imports the numerical libraries only when it runs."""

import json
from pathlib import Path
from typing import Any

import click

import robustopt as ro
import robustopt_graph
import robustopt_tail as tail

BASES = {
    "deepwalk": "DeepWalk",
    "node2vec": "Node2Vec",
    "graphsage": "GraphSAGE",
    "sdne": "SDNE",
    "arga": "ARGA",
    "ddgcn": "DDGCN",
}

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command(cls=ro.Command, context_settings={"show_default": True})
@robustopt_graph.edge_options
@click.option(
    "--embeddings",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="word2vec text or .bin, .npy, .npz or a table.",
)
@robustopt_graph.columns_option(
    "--feature-columns", "In a table of embeddings, the column of ids, then any others to keep."
)
@click.option(
    "--base",
    type=click.Choice(list(BASES)),
    help="Without --embeddings, how to make them. By default, deepwalk.",
)
@click.option("--out", type=_OUTPUT, required=True, help="The suffix decides the format.")
@click.option("--max-degree", default=5, help="A tail has at most this many neighbours.")
@click.option(
    "--objective",
    type=click.Choice(["classification", "links"]),
    default="classification",
    help="What the vectors are for.",
)
@click.option("--method", type=click.Choice(["default", "meta-tail2vec"]), default="default")
@click.option("--save", type=_OUTPUT, help="Also save the refiner, to embed newcomers later.")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")
def refine(
    edges: Path,
    embeddings: Path | None,
    feature_columns: list[str] | None,
    base: str | None,
    out: Path,
    max_degree: int,
    objective: Any,
    method: str,
    save: Path | None,
    seed: int,
    as_json: bool,
    **edge_settings: Any,
) -> None:
    """Give nodes with few links better embeddings, and leave the others as they are."""
    if embeddings and base:
        raise click.UsageError("Give --embeddings or --base, not both.")
    if method != "default" and (save or objective != "classification"):
        raise click.UsageError("--save and --objective belong to the default method.")
    inputs = [path.resolve() for path in (edges, embeddings) if path]
    outputs = [path.resolve() for path in (out, save) if path]
    if len(set(outputs) - set(inputs)) < len(outputs):
        raise click.UsageError("--out and --save each need a file that is no other option's.")

    from robustopt_tail.alignment import Alignment, check_degree
    from robustopt_tail.files.embeddings import checked_kind
    from robustopt_tail.refinement import apply

    check_degree(max_degree)
    graph = robustopt_graph.read_graph(edges, **edge_settings)
    given: Any
    if embeddings:
        given = tail.read_embeddings(embeddings, columns=feature_columns, known=graph.ids)
    else:
        checked_kind(out, graph.ids)
        click.echo(f"Embedding {len(graph)} nodes with {base or 'deepwalk'}.", err=True)
        given = getattr(tail, BASES[base or "deepwalk"])()(graph, seed)
    aligned = Alignment.of(graph, given, max_degree)
    checked_kind(out, aligned.vectors.ids)
    if method == "default":
        refiner = tail.Refiner.of(aligned, objective, seed)
        tail.write_embeddings(refiner.vectors, out)
        if save:
            refiner.save(save)
    else:
        tail.write_embeddings(apply(tail.MetaTail2Vec(), aligned, seed), out)
    counts = aligned.counts()
    summary = f"Wrote {out}: {counts['refined']} vector(s) refined, {counts['heads']} head(s) kept."
    click.echo(json.dumps({"out": str(out), **counts}) if as_json else summary)
