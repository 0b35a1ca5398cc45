"""The hooks. Each imports what it offers when it is called, to keep start-up quick."""

from collections.abc import Callable
from functools import partial
from typing import Any

import robustopt as ro
import robustopt_graph as graph


@ro.hookimpl
def robustopt_datasets() -> dict[str, Callable[..., Any]]:
    from robustopt_graph import datasets

    named = {name: partial(datasets.load_dataset, name) for name in datasets.NAMED}
    return {**named, "digits": datasets.digits}


@ro.hookimpl
def robustopt_backbones() -> dict[str, Callable[..., Any]]:
    return {
        "hop-mix": graph.HopMix,
        "smoothed": graph.Smoothed,
        "sgc": graph.SGC,
        "graphsage": graph.GraphSAGE,
        "gcn": graph.GCN,
    }


@ro.hookimpl
def robustopt_samplers() -> dict[str, Callable[..., Any]]:
    return {
        "episodes": graph.Episodes,
        "far-episodes": graph.FarEpisodes,
        "walk-episodes": graph.WalkEpisodes,
    }


@ro.hookimpl
def robustopt_learners() -> dict[str, Callable[..., Any]]:
    return {"proto-maml": graph.ProtoMAML}


@ro.hookimpl
def robustopt_migrate(checkpoint: dict[str, Any], data: Any, backbone: Any) -> None:
    from robustopt_graph.migrations import migrate

    migrate(checkpoint, data, backbone)


@ro.hookimpl
def robustopt_commands() -> dict[str, Any]:
    from robustopt_graph import commands

    names = "classify", "regress", "suspects", "search", "fit", "predict", "evaluate"
    return {name: getattr(commands, name) for name in names}
