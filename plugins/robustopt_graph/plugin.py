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
    return {"sgc": graph.SGC}


@ro.hookimpl
def robustopt_samplers() -> dict[str, Callable[..., Any]]:
    return {"episodes": graph.Episodes}
