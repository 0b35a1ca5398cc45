"""The commands that label a graph's nodes. They import torch only when they run."""

import json
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import click

import robustopt as ro
import robustopt_graph as graph
import robustopt_io
from robustopt_io.options import (
    FILE,
    columns_option,
    edge_options,
    feature_options,
    node_options,
    refuse_overwriting,
    together,
)

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")
_seed = click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
_device = click.option("--device", default="cpu", show_default=True)


_out = click.option(
    "--out", type=_OUTPUT, required=True, help="A .csv, .tsv, .parquet or .xlsx file."
)
_running = together(_seed, _device, _json)
_nodes = together(
    click.option(
        "--nodes", type=FILE, help="Answer only for these nodes, one a line or in a table."
    ),
    click.option("--node-column", metavar="COLUMN", help="That table's column of nodes."),
)
_labelling = together(
    click.option("--support", type=FILE, help="Examples of new classes, laid out like --labels."),
    columns_option("--support-columns", "The column of labels, or those of nodes and labels."),
    _nodes,
    _out,
    click.option(
        "--transductive", is_flag=True, help="Let the unlabelled nodes inform each other."
    ),
    click.option("--with-known", is_flag=True, help="Let the known classes compete with the new."),
    click.option("--probabilities", is_flag=True, help="Also write every class's probability."),
    click.option("--explain", is_flag=True, help="Also write the reason for each label."),
    click.option(
        "--as-classes", is_flag=True, help="Take labels that look like measurements as classes."
    ),
)


@click.command(cls=ro.Command)
@edge_options
@node_options
@_labelling
@click.option("--no-estimate", is_flag=True, help="Skip the estimate of the accuracy.")
@_running
def classify(out: Path, as_json: bool, **options: Any) -> None:
    """Label a graph's unlabelled nodes, from many examples or from a few."""
    if options["labels"] is None and options["support"] is None:
        raise click.UsageError("Give --labels, --support or both.")
    if options["with_known"] and (options["labels"] is None or options["support"] is None):
        raise click.UsageError("--with-known needs both --labels and --support.")
    table, estimate = _work(options, out).classify(options)
    summary = "Wrote the labels of {} node(s) to {}."
    _write(table, out, as_json, summary, estimate=estimate and estimate._asdict())
    if not (as_json or options["no_estimate"] or options["multi_label"] == "all"):
        click.echo(estimate or "There are too few labels to estimate the accuracy.")


@click.command(cls=ro.Command)
@edge_options
@node_options
@together(_nodes, _out, _running)
def regress(out: Path, as_json: bool, **options: Any) -> None:
    """Predict a number for each node, with a 90% interval, from the numbers in --labels."""
    if options["labels"] is None:
        raise click.UsageError("Give the known numbers in --labels.")
    # Minus one is an ordinary value here.
    options["unlabelled"] = "NA" if options["unlabelled"] is None else options["unlabelled"]
    question = _work(options, out).Question.read(options)
    with question.fitted(options) as model:
        table = model.regress(nodes=question.asked)
    _write(table, out, as_json, "Wrote the values of {} node(s) to {}.")


@click.command(cls=ro.Command)
@edge_options
@node_options
@click.option("--top", type=click.IntRange(1), help="The most labels to write; by default, all.")
@click.option(
    "--as-classes", is_flag=True, help="Take labels that look like measurements as classes."
)
@together(_out, _running)
def suspects(out: Path, as_json: bool, **options: Any) -> None:
    """Rank the labels in --labels by how likely they are to be wrong."""
    if options["labels"] is None:
        raise click.UsageError("Give the labels to check in --labels.")
    question = _work(options, out).Question.read(options)
    if not options["as_classes"]:
        question.check_classes()
    with question.fitted(options) as model:
        table = model.suspects()[: options["top"]].round({"score": 4})
    _write(table, out, as_json, "Wrote {} label(s) to {}, the likeliest error first.")


@click.command(cls=ro.Command)
@edge_options
@node_options
@click.option("--out", type=_OUTPUT, required=True, help="The model, a .safetensors file.")
@_running
def fit(out: Path, as_json: bool, **options: Any) -> None:
    """Store a model of a graph and its labels, for `predict`."""
    refuse_overwriting(options, out)
    with _work(options, None).Question.read(options).fitted(options) as model:
        model.save(out)
    summary = f"Stored a model of {len(model.graph)} node(s) in {out}."
    click.echo(json.dumps({"nodes": len(model.graph)}) if as_json else summary)


@click.command(cls=ro.Command)
@click.option("--model", type=FILE, required=True, help="What `fit` stored.")
@partial(edge_options, required=False)
@node_options
@_labelling
@click.option("--numbers", is_flag=True, help="Predict numbers, as `regress` does.")
@together(_device, _json)
def predict(out: Path, as_json: bool, **options: Any) -> None:
    """Label nodes with a stored model. For newcomers, give the whole graph as it is now."""
    if options["edges"] is None and (options["features"] or options["labels"]):
        raise click.UsageError("--features and --labels describe a changed graph. Add its --edges.")
    table = _work(options, out).predict(options)
    _write(table, out, as_json, "Wrote the predictions for {} node(s) to {}.")


@click.command(cls=ro.Command)
@edge_options
@feature_options
@click.option("--example", multiple=True, metavar="NODE", help="A node to search from. Repeat it.")
@click.option("--examples", type=FILE, help="Such nodes, one a line or in a table.")
@click.option("--example-column", metavar="COLUMN", help="The table's column of nodes.")
@click.option("--top", type=click.IntRange(1), help="The most nodes to write; by default, all.")
@together(_nodes, _out, _running)
def search(out: Path, as_json: bool, **options: Any) -> None:
    """Rank a graph's nodes by their likeness to a few examples."""
    if not options["example"] and options["examples"] is None:
        raise click.UsageError("Give --example or --examples.")
    _write(_work(options, out).search(options), out, as_json, "Wrote {} node(s) to {}, best first.")


@click.command(cls=ro.Command)
@click.argument("config", type=FILE, required=False)
@click.option("--dataset", help="A named graph, in place of files.")
@partial(edge_options, required=False)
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


def _work(options: dict[str, Any], table: Path | None) -> Any:
    """Refuse a bad name for the table before the work, and return the module that does it."""
    if table is not None:
        refuse_overwriting(options, table)
        robustopt_io.check_table_suffix(table)
    return import_module("robustopt_graph.fewshot.labelling")


def _write(table: Any, out: Path, as_json: bool, summary: str, **more: Any) -> None:
    robustopt_io.write_table(table, out)
    click.echo(
        json.dumps({"nodes": len(table), **more}) if as_json else summary.format(len(table), out)
    )


def _configured(config: Any, robustness: bool, edge_attack: bool) -> Any:
    sampler = ro.build("samplers", config.sampler)
    if not isinstance(sampler, graph.Episodes):
        shots = getattr(sampler, "shots", 1)
        return config.run(ro.robustness_measures(shots) if robustness else None)
    parts = sampler, ro.build("backbones", config.backbone), config.rows()
    settings = config.model_dump(include={"episodes", "seed", "device", "output"})
    data = ro.build("datasets", config.dataset)
    return graph.evaluate(data, *parts, robustness=robustness, edge_attack=edge_attack, **settings)
