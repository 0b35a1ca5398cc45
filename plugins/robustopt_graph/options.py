"""Command-line options that name a graph's files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def edge_options(command: Callable[..., Any], required: bool = True) -> Callable[..., Any]:
    """Add ``edges`` and the options that describe it, as `read_graph` takes them."""
    return _with(
        command,
        click.option(
            "--edges", type=FILE, required=required, help="Edge list, adjacency list or arrays."
        ),
        columns_option("--edge-columns", "The two ends of an edge, by name or by position from 1."),
        click.option(
            "--edge-format",
            type=click.Choice(["table", "adjlist"]),
            help="By default, only .adjlist and .adj are adjacency lists.",
        ),
        click.option(
            "--edge-weights",
            metavar="COLUMN",
            help="The column of weights, or `none`. By default, the one named `weight`.",
        ),
        click.option(
            "--node-kinds",
            type=click.Choice(["one", "two"]),
            help="With two, user 7 and movie 7 are the nodes user:7 and movie:7.",
        ),
    )


def feature_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add ``features``, ``feature_columns`` and ``categories``, as `read_graph` takes them."""
    return _with(
        command,
        click.option(
            "--features",
            type=FILE,
            multiple=True,
            help="Table with raw columns, JSON lists of feature ids, or arrays. Repeat to join.",
        ),
        columns_option(
            "--feature-columns",
            "The column of ids, then any others to keep. Once, or once for each file.",
            multiple=True,
        ),
        columns_option("--categories", "Columns of features that only look like numbers."),
    )


def node_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the features, the labels and their columns, as `read_graph` takes them."""
    return _with(
        command,
        feature_options,
        click.option("--labels", type=FILE, help="The known label of some nodes."),
        columns_option("--label-columns", "The column of nodes and that of labels."),
        click.option(
            "--multi-label",
            type=click.Choice(["first", "whole"]),
            help="What to keep of a cell such as Comedy|Drama.",
        ),
    )


def columns_option(flag: str, text: str, multiple: bool = False) -> Any:
    """Return an option that takes columns separated by commas, and gives them as a list."""

    def split(_context: Any, _option: Any, value: Any) -> list[Any] | None:
        if multiple:
            return [columns.split(",") for columns in value] or None
        return None if value is None else value.split(",")

    return click.option(flag, metavar="A,B", multiple=multiple, callback=split, help=text)


def _with(command: Callable[..., Any], *options: Any) -> Callable[..., Any]:
    for option in reversed(options):
        command = option(command)
    return command
