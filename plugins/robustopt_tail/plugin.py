"""The hooks. Each imports what it offers when it is called, to keep start-up quick."""

from collections.abc import Callable
from typing import Any

import robustopt as ro
import robustopt_tail as tail


@ro.hookimpl
def robustopt_datasets() -> dict[str, Callable[..., Any]]:
    return {"embedded": tail.embedded}


@ro.hookimpl
def robustopt_backbones() -> dict[str, Callable[..., Any]]:
    return {"tail-regressor": tail.TailRegressor}


@ro.hookimpl
def robustopt_samplers() -> dict[str, Callable[..., Any]]:
    return {"locality-tasks": tail.LocalityTasks}


@ro.hookimpl
def robustopt_commands() -> dict[str, Any]:
    from robustopt_tail.command import refine

    return {"refine": refine}
