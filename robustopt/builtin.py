"""The core's own learners, adversaries and commands, offered through the public hooks."""

from collections.abc import Callable
from typing import Any

import robustopt as ro
from robustopt.extension.hooks import hookimpl


@hookimpl
def robustopt_adversaries() -> dict[str, Callable[..., Any]]:
    return {
        "gradient-step": ro.GradientStep,
        "wasserstein": ro.Wasserstein,
        "norm-ball": ro.NormBall,
    }


@hookimpl
def robustopt_learners() -> dict[str, Callable[..., Any]]:
    return {
        "imaml": ro.IMAML,
        "maml": ro.MAML,
        "maml++": ro.MAMLPlusPlus,
        "protonet": ro.ProtoNet,
        "reptile": ro.Reptile,
        "ridge-head": ro.RidgeHead,
    }


@hookimpl
def robustopt_samplers() -> dict[str, Callable[..., Any]]:
    return {"class-episodes": ro.Episodes}


@hookimpl
def robustopt_commands() -> dict[str, Any]:
    from robustopt import commands

    return {"train": commands.train, "plugins": commands.plugins}


@hookimpl(trylast=True)
def robustopt_descent(learner: Any) -> Any:
    # A subclass that has verbs of its own may adapt in its own way.
    verbs = "clone", "adapt", "forward"
    if all(getattr(type(learner), verb, None) is getattr(ro.MAML, verb) for verb in verbs):
        return learner.descent
    return learner.descent if type(learner) is ro.Reptile and learner.is_described else None


@hookimpl(trylast=True)
def robustopt_update(learner: Any) -> Any:
    if type(learner) is not ro.Reptile:
        return None
    return lambda clone, loss, order: clone.adapt(loss, remember=order is not ro.Order.NONE)


@hookimpl(trylast=True)
def robustopt_objective(learner: Any) -> Any:
    return ro.reptile_objective if isinstance(learner, ro.Reptile) else None
