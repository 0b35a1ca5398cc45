"""The core's subcommands. They import torch only when they run."""

import json
from pathlib import Path

import click

import robustopt as ro
from robustopt.extension.discovery import KINDS, registry

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")


@click.command(cls=ro.Command)
@click.argument("config", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@_json
def train(config: Path, as_json: bool) -> None:
    """Meta-train the methods of a YAML file and test them on paired episodes."""
    from robustopt._torch.distributed import launched

    job = ro.Config.load(config)
    with launched(job.device) as rank:
        report = job.run()
    if rank == 0:
        click.echo(report.to_json() if as_json else report)


@click.command(cls=ro.Command)
@_json
def plugins(as_json: bool) -> None:
    """List what the installed plugins offer."""
    offers = {
        kind: {name: list(owners) for name, owners in registry().offers(kind).items()}
        for kind in KINDS
    }
    if as_json:
        click.echo(json.dumps({**offers, "failures": registry().failures}))
        return
    for kind, names in offers.items():
        click.echo(kind)
        for name, owners in names.items():
            click.echo(f"  {name:<24}{' and '.join(owners)}{' (clash)' * (len(owners) > 1)}")
    for plugin, why in registry().failures.items():
        click.echo(f"Plugin {plugin!r} failed: {why}")
