"""The commands ``classify``, ``search`` and ``evaluate``. They import torch only when they run."""

import json
from pathlib import Path
from typing import Any

import click

import robustopt as ro
import robustopt_graph as graph
from robustopt_graph.options import (
    FILE,
    columns_option,
    edge_options,
    feature_options,
    node_options,
    refuse_overwriting,
)

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")
_seed = click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
_device = click.option("--device", default="cpu", show_default=True)


@click.command(cls=ro.Command)
@edge_options
@node_options
@click.option("--support", type=FILE, help="Examples of new classes, laid out like --labels.")
@columns_option("--support-columns", "The column of labels, or those of nodes and labels.")
@click.option("--out", type=_OUTPUT, required=True, help="A .csv, .tsv, .parquet or .xlsx file.")
@click.option("--transductive", is_flag=True, help="Let the unlabelled nodes inform each other.")
@click.option("--with-known", is_flag=True, help="Let the known classes compete with the new.")
@click.option("--probabilities", is_flag=True, help="Also write every class's probability.")
@click.option("--no-estimate", is_flag=True, help="Skip the estimate of the accuracy.")
@_seed
@_device
@_json
def classify(out: Path, as_json: bool, **options: Any) -> None:
    """Label a graph's unlabelled nodes, from many examples or from a few."""
    if options["labels"] is None and options["support"] is None:
        raise click.UsageError("Give --labels, --support or both.")
    if options["with_known"] and (options["labels"] is None or options["support"] is None):
        raise click.UsageError("--with-known needs both --labels and --support.")
    refuse_overwriting(options, out)
    _check_suffix(out)
    from robustopt_graph.fewshot.labelling import classify

    table, estimate = classify(**options)
    graph.files.write_table(table, out)
    if as_json:
        click.echo(json.dumps({"nodes": len(table), "estimate": estimate and estimate._asdict()}))
        return
    click.echo(f"Wrote the labels of {len(table)} node(s) to {out}.")
    if not options["no_estimate"]:
        click.echo(estimate or "There are too few labels to estimate the accuracy.")


@click.command(cls=ro.Command)
@edge_options
@feature_options
@click.option("--example", multiple=True, metavar="NODE", help="A node to search from. Repeat it.")
@click.option("--examples", type=FILE, help="Such nodes, one a line or in a table.")
@click.option("--example-column", metavar="COLUMN", help="The table's column of nodes.")
@click.option("--top", type=click.IntRange(1), help="The most nodes to write; by default, all.")
@click.option("--out", type=_OUTPUT, required=True, help="A .csv, .tsv, .parquet or .xlsx file.")
@_seed
@_device
@_json
def search(out: Path, as_json: bool, **options: Any) -> None:
    """Rank a graph's nodes by their likeness to a few examples."""
    if not options["example"] and options["examples"] is None:
        raise click.UsageError("Give --example or --examples.")
    refuse_overwriting(options, out)
    _check_suffix(out)
    from robustopt_graph.fewshot.labelling import search

    table = search(**options)
    graph.files.write_table(table, out)
    summary = f"Wrote {len(table)} node(s) to {out}, best first."
    click.echo(json.dumps({"nodes": len(table)}) if as_json else summary)


@click.command(cls=ro.Command)
@click.argument("config", type=FILE, required=False)
@click.option("--dataset", help="A named graph, in place of files.")
@(lambda command: edge_options(command, required=False))
@node_options
@click.option("--ways", default=2, show_default=True, help="Classes in an episode.")
@click.option("--shots", default=1, show_default=True, help="Examples of each class.")
@click.option("--queries", default=10, show_default=True, help="Test nodes of each class.")
@click.option("--test-classes", type=int, help="Classes held out in a split; by default, --ways.")
@click.option("--splits", "max_splits", default=21, show_default=True, help="The most to try.")
@click.option("--episodes", type=click.IntRange(1), default=200, show_default=True, help="A split.")
@click.option("--far", is_flag=True, help="Take queries that lie far from the examples.")
@click.option("--robustness", is_flag=True, help="Also measure attacks and wrong labels.")
@click.option("--edge-attack", is_flag=True, help="Also measure adversarial edge flips; slow.")
@click.option("--plot", type=_OUTPUT, help="Draw the curves to this .png, .svg or .pdf file.")
@_seed
@_device
@_json
def evaluate(config: Path | None, plot: Path | None, as_json: bool, **options: Any) -> None:
    """Test the default model, or a YAML file's methods, beside the training-free baseline."""
    if [config, options["dataset"], options["edges"]].count(None) != 2:
        raise click.UsageError("Give one of CONFIG, --dataset and --edges.")
    if plot is not None:
        refuse_overwriting({**options, "config": config}, plot)
    attacks = {key: options.pop(key) for key in ("robustness", "edge_attack")}
    if config is None:
        report = _default_model(**options, **attacks)
    else:
        source = click.get_current_context().get_parameter_source
        if given := [key for key in options if source(key) != click.core.ParameterSource.DEFAULT]:
            raise click.UsageError(f"With CONFIG, set {given} in the file.")
        report = _configured(ro.Config.load(config), **attacks)
    click.echo(report.to_json() if as_json else report)
    if plot is not None:
        ro.plot(report, plot)


def _default_model(dataset: str | None, far: bool, **options: Any) -> Any:
    def take(*keys: str) -> dict[str, Any]:
        return {key: options.pop(key) for key in keys}

    shape = take("ways", "shots", "queries", "test_classes", "max_splits")
    sampler = (graph.FarEpisodes if far else graph.Episodes)(**shape)
    settings = take("episodes", "seed", "device", "robustness", "edge_attack")
    if dataset is not None and any(options.values()):
        raise click.UsageError("--dataset takes no files.")
    data = graph.read_graph(**options) if dataset is None else ro.build("datasets", dataset)
    return graph.evaluate(data, sampler, **settings)


def _check_suffix(out: Path) -> None:
    """Refuse the output's name before the work, and not after it."""
    from robustopt_graph.files.writing import check_table_suffix

    check_table_suffix(out)


def _configured(config: Any, robustness: bool, edge_attack: bool) -> Any:
    sampler = ro.build("samplers", config.sampler)
    if not isinstance(sampler, graph.Episodes):
        shots = getattr(sampler, "shots", 1)
        return config.run(ro.robustness_measures(shots) if robustness else None)
    parts = sampler, ro.build("backbones", config.backbone), config.rows()
    settings = config.model_dump(include={"episodes", "seed", "device", "output"})
    data = ro.build("datasets", config.dataset)
    return graph.evaluate(data, *parts, robustness=robustness, edge_attack=edge_attack, **settings)
