"""Command-line options that name a graph's files."""

from collections.abc import Callable
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import Any

import click

from robustopt_io.layout import table_file

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def edge_options(command: Callable[..., Any], required: bool = True) -> Callable[..., Any]:
    """Add ``edges`` and the options that describe it, as `read_graph` takes them.

    It also adds ``--header`` and ``--separator``, which reach the readers with the paths of all
    the command's input files.
    """
    return _with(
        _laid_out(command),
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
        click.option(
            "--header",
            metavar="[FILE=]yes|no|LINE",
            multiple=True,
            help="Whether a table has a header, or on which line. FILE is a file's name or its "
            "option, as in edges=no; without it, every table.",
        ),
        click.option(
            "--separator",
            metavar="[FILE=]MARK",
            multiple=True,
            help="comma, semicolon, tab, bar, space or a character. FILE is as for --header.",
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
    """Add the directions, the features and the labels, as `read_graph` takes them."""
    return _with(
        command,
        click.option("--directed", is_flag=True, help="Treat in- and out-neighbours apart."),
        feature_options,
        click.option("--labels", type=FILE, help="The known label of some nodes."),
        columns_option("--label-columns", "The column of labels, or those of nodes and labels."),
        click.option(
            "--multi-label",
            type=click.Choice(["all", "first", "whole"]),
            help="What to keep of a cell such as Comedy|Drama. With all, sets are predicted.",
        ),
        click.option(
            "--unlabelled",
            metavar="TEXT",
            help="What stands for no label, besides an empty cell. By default, -1.",
        ),
    )


def columns_option(flag: str, text: str, multiple: bool = False) -> Any:
    """Return an option that takes columns separated by commas, and gives them as a list."""

    def split(_context: Any, _option: Any, value: Any) -> list[Any] | None:
        if multiple:
            return [columns.split(",") for columns in value] or None
        return None if value is None else value.split(",")

    return click.option(flag, metavar="A,B", multiple=multiple, callback=split, help=text)


def _laid_out(command: Callable[..., Any]) -> Callable[..., Any]:
    """Return the command with ``header`` and ``separator`` moved into the paths they describe."""

    @wraps(command)
    def run(header: tuple[str, ...], separator: tuple[str, ...], **options: Any) -> Any:
        inputs = {
            name: paths if isinstance(paths := options[name], tuple) else (paths,)
            for option in click.get_current_context().command.params
            if getattr(option.type, "exists", False) and options.get(name := str(option.name))
        }
        files = [(name, path) for name, paths in inputs.items() for path in paths]
        headers, marks = (
            _by_file("--header", header, files),
            _by_file("--separator", separator, files),
        )
        for name, paths in inputs.items() if header or separator else ():
            found = tuple(
                table_file(path, header=_header(headers.get(path)), separator=marks.get(path))
                for path in paths
            )
            options[name] = found if isinstance(options[name], tuple) else found[0]
        return command(**options)

    return run


def _by_file(flag: str, given: tuple[str, ...], files: list[tuple[str, Path]]) -> dict[Path, str]:
    """Return each file's value. One that names its file outranks one for all."""
    values: dict[Path, str] = {}
    for text in sorted(given, key=lambda text: "=" in text[:-1]):
        target = text[:-1].rpartition("=")[0]
        paths = [p for name, p in files if target in ("", name, p.name) or Path(target) == p]
        if not paths:
            names = [name for option, path in files for name in (option, path.name)]
            raise click.UsageError(f"{flag} {text}: name one of the input files, {names}.")
        values |= dict.fromkeys(paths, text.removeprefix(f"{target}=") if target else text)
    return values


def _header(text: str | None) -> Any:
    if text is None:
        return None
    return int(text) if text.isdecimal() else {"yes": True, "no": False}.get(text.lower(), text)


def together(*options: Any) -> Callable[..., Any]:
    """Return one decorator that adds all these options."""
    return lambda command: _with(command, *options)


def _with(command: Callable[..., Any], *options: Any) -> Callable[..., Any]:
    for option in reversed(options):
        command = option(command)
    return command


def refuse_overwriting(inputs: dict[str, Any], *outputs: Path | None) -> None:
    """Stop a command whose output is one of its inputs, under any name, or another output."""
    written = [path for path in outputs if path is not None]
    if len({path.resolve() for path in written}) < len(written):
        raise click.UsageError("Each output needs a file that is no other option's.")
    for name, value in inputs.items():
        for path in value if isinstance(value, tuple) else [value]:
            for out in written:
                if isinstance(path, PathLike) and out.exists() and out.samefile(path):
                    raise click.UsageError(
                        f"{out} is the file of {name}. Write to one that is no other option's."
                    )
