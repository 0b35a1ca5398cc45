"""Command-line options that name a graph's files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def edge_options(command: Callable[..., Any], required: bool = True) -> Callable[..., Any]:
    """Add ``edges``, ``edge_columns`` and ``edge_format``, as `read_graph` takes them."""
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
    )


def node_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the features, the labels and their columns, as `read_graph` takes them."""
    return _with(
        command,
        click.option("--features", type=FILE, help="Table, JSON lists of feature ids, or arrays."),
        columns_option("--feature-columns", "The column of ids, then any others to keep."),
        click.option("--labels", type=FILE, help="The known label of some nodes."),
        columns_option("--label-columns", "The column of nodes and that of labels."),
    )


def columns_option(flag: str, text: str) -> Any:
    """Return an option that takes columns separated by commas, and gives them as a list."""

    def split(_context: Any, _option: Any, value: str | None) -> list[str] | None:
        return None if value is None else value.split(",")

    return click.option(flag, metavar="A,B", callback=split, help=text)


def _with(command: Callable[..., Any], *options: Any) -> Callable[..., Any]:
    for option in reversed(options):
        command = option(command)
    return command
