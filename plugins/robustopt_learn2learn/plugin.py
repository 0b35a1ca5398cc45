"""The hooks. None imports learn2learn: whoever holds one of its learners has done that already."""

import sys
from collections.abc import Callable
from typing import Any

import robustopt as ro
import robustopt_learn2learn


@ro.hookimpl
def robustopt_descent(learner: Any) -> Callable[[], Any] | None:
    """Describe MAML and MetaSGD. A subclass may adapt in its own way, so it keeps its clone."""
    algorithms = sys.modules.get("learn2learn.algorithms")
    if algorithms is None or type(learner) not in (algorithms.MAML, algorithms.MetaSGD):
        return None
    has_rates = type(learner) is algorithms.MetaSGD

    def describe() -> ro.Descent:
        weights = dict(learner.module.named_parameters())
        rates = learner.lrs if has_rates else [learner.lr] * len(weights)
        pairs = zip(weights.items(), rates, strict=True)
        return ro.Descent(
            module=learner.module,
            rates={name: rate for (name, weight), rate in pairs if weight.requires_grad},
            first_order=learner.first_order,
        )

    return describe


@ro.hookimpl(trylast=True)
def robustopt_update(learner: Any) -> Callable[..., None] | None:
    """Let GBML and the subclasses of MAML pass over frozen and unused parameters."""
    algorithms = sys.modules.get("learn2learn.algorithms")
    if algorithms is None or not isinstance(learner, algorithms.MAML | algorithms.GBML):
        return None

    # A transform that adapts takes its gradient through the step before.
    needs_history = isinstance(learner, algorithms.GBML) and learner.adapt_transform

    def update(clone: Any, loss: Any, order: ro.Order) -> None:
        clone.allow_unused = clone.allow_nograd = True
        flag = clone.first_order
        try:
            clone.first_order |= order is not ro.Order.SECOND and not needs_history
            clone.adapt(loss)
        finally:
            clone.first_order = flag

    vars(update)["needs_history"] = needs_history
    return update


@ro.hookimpl
def robustopt_learners() -> dict[str, Callable[..., Any]]:
    return {"l2l-maml": maml, "l2l-meta-sgd": meta_sgd, "l2l-meta-curvature": meta_curvature}


@ro.hookimpl
def robustopt_samplers() -> dict[str, Callable[..., Any]]:
    return {"l2l-tasksets": robustopt_learn2learn.Tasksets}


def maml(model: Any, lr: float, first_order: bool = False) -> Any:
    return _learn2learn().algorithms.MAML(model, lr=lr, first_order=first_order)


def meta_sgd(model: Any, lr: float, first_order: bool = False) -> Any:
    return _learn2learn().algorithms.MetaSGD(model, lr=lr, first_order=first_order)


def meta_curvature(model: Any, lr: float, first_order: bool = False) -> Any:
    l2l = _learn2learn()
    transform = l2l.optim.transforms.MetaCurvatureTransform
    return l2l.algorithms.GBML(model, transform, lr=lr, first_order=first_order)


def _learn2learn() -> Any:
    try:
        import learn2learn
    except ImportError as error:
        raise ValueError(
            f"learn2learn cannot be imported ({error}). Use the learner `maml`, which needs none, "
            "or install it as docs/install.md shows."
        ) from None
    return learn2learn
