"""``robustopt refine``. It imports the numerical libraries only when it runs."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

import robustopt as ro
import robustopt_io
import robustopt_tail as tail
from robustopt_io import options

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
@options.edge_options
@click.option(
    "--embeddings",
    type=options.FILE,
    help="word2vec text or .bin, .npy, .npz or a table.",
)
@options.columns_option(
    "--embedding-columns", "In a table of embeddings, the column of ids, then any others to keep."
)
@options.feature_options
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
@click.option(
    "--similarity",
    type=click.Choice(["cosine", "dot"]),
    default="cosine",
    help="How links will be ranked.",
)
@click.option("--report", is_flag=True, help="Score before and after, beside the neighbour mean.")
@click.option("--labels", type=options.FILE, help="Known labels, which only the report reads.")
@options.columns_option("--label-columns", "The column of nodes and that of labels.")
@click.option("--method", type=click.Choice(["default", "meta-tail2vec"]), default="default")
@click.option("--save", type=_OUTPUT, help="Also save the refiner, to embed newcomers later.")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")
def refine(
    edges: Path,
    embeddings: Path | None,
    embedding_columns: list[str] | None,
    features: tuple[Path, ...],
    feature_columns: list[list[str]] | None,
    base: str | None,
    out: Path,
    max_degree: int,
    objective: Any,
    similarity: Any,
    report: bool,
    labels: Path | None,
    method: str,
    save: Path | None,
    seed: int,
    as_json: bool,
    **settings: Any,
) -> None:
    """Give nodes with few links better embeddings, and leave the others as they are."""
    if embeddings and base:
        raise click.UsageError("Give --embeddings or --base, not both.")
    if method != "default" and (save or features or objective != "classification"):
        raise click.UsageError("--save, --features and --objective belong to the default method.")
    if similarity == "dot" and objective != "links":
        raise click.UsageError("--similarity dot needs --objective links.")
    if labels and not report:
        raise click.UsageError("Refinement reads no labels. Add --report to score on them.")
    if feature_columns and not features:
        raise click.UsageError("--feature-columns needs --features; see --embedding-columns.")
    inputs = {"edges": edges, "embeddings": embeddings, "labels": labels, "features": features}
    options.refuse_overwriting(inputs, out, save)

    from robustopt_tail.alignment import Alignment, check_degree
    from robustopt_tail.files.embeddings import checked_kind
    from robustopt_tail.refinement import apply

    check_degree(max_degree)
    graph = robustopt_io.read_graph(
        edges, list(features) or None, labels, feature_columns=feature_columns, **settings
    )
    click.get_current_context().with_resource(ro.threads_for(10**4 * len(graph)))
    given: Any
    embedder = None if embeddings else getattr(tail, BASES[base or "deepwalk"])()
    if embedder is None:
        assert embeddings is not None
        given = tail.read_embeddings(embeddings, columns=embedding_columns, known=graph.ids)
    else:
        checked_kind(out, graph.ids)
        click.echo(f"Embedding {len(graph)} nodes with {base or 'deepwalk'}.", err=True)
        given = embedder(graph, seed)
        if features:
            # A node with no link has a random vector, and its features give a better one.
            linked = graph.degree > 0
            given = robustopt_io.Vectors(graph.ids[linked], given[linked])
    aligned = Alignment.of(graph, given, max_degree, graph.features if features else None)
    checked_kind(out, aligned.vectors.ids)

    found: dict[str, Any] = {"out": str(out), **aligned.counts()}
    chosen: Any = tail.MetaTail2Vec()
    if method == "default":
        chosen = tail.Repair(objective=objective, similarity=similarity)
        refiner = tail.Refiner.of(aligned, chosen, seed)
        refined, found["decision"] = refiner.vectors, refiner.decision
    else:
        refined = apply(chosen, aligned, seed)
    with ExitStack() as both:
        if save:  # It takes the old file's place only once the vectors are written.
            refiner.save(both.enter_context(ro.atomic_write(save)))
        tail.write_embeddings(refined, out)
    found["moved"] = aligned.moved(refined)
    lines = [f"Wrote {out}: {found['moved']} vector(s) refined, {found['heads']} head(s) kept."]
    if report:
        from robustopt_tail.evaluation.report import Comparison

        y = graph.y[graph.ids.map(str).get_indexer(aligned.nodes)] if labels else None
        after = refined.matrix[aligned.rows[aligned.problem.tails]]
        scored = Comparison.of(aligned.problem, chosen, after, y, similarity, embedder, seed)
        found |= {"report": scored.summary(), "vectors_remember_links": scored.remembered}
        lines.append(scored.text())
    click.echo(json.dumps(found) if as_json else "\n".join(lines))
