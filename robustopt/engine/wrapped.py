"""What the core knows about a wrapped meta-learner, gathered once from the hooks."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from robustopt._torch.cloning import rebind
from robustopt._torch.kernels import twice_differentiable
from robustopt.algorithms.descent import FIRST_ORDER_PASS, Order
from robustopt.engine.reading import Reader
from robustopt.extension.discovery import registry
from robustopt.learners.loop import DescentCopy, LoopLearner, OwnClone, Update, model_of
from robustopt.rule import Rule
from robustopt.tasks import Inputs, call


class Wrapped:
    """A meta-learner, with the plugins' answers about it.

    Attributes:
        describe: Returns its `Descent`; None if it adapts in some other way.
        objective: Its meta-objective, if that is not the query loss.
        reader: What has been recorded of its model. That outlasts a change of settings.
    """

    def __init__(self, learner: Any) -> None:
        if not all(callable(getattr(learner, verb, None)) for verb in ("clone", "adapt")):
            raise TypeError(
                f"{type(learner).__name__} has no clone() and adapt(loss). "
                "Wrap a plain model first, as in robustopt.MAML(model, lr=0.1)."
            )
        hook = registry().answer
        self.learner = learner
        self.module = model_of(learner)
        self.reader = Reader()
        (describe, describer), (update, updater) = (hook(n, learner) for n in ("descent", "update"))
        # A plugin that brings an update of its own means it to be used.
        overruled = (
            describer and updater and updater.plugin is not describer.plugin and not updater.trylast
        )
        self.describe: Any = None if overruled else describe
        self.objective = hook("objective", learner)[0]
        self.update = update or _own_update(learner)
        self.kernels = twice_differentiable(self.module)
        layers = [] if self.module is None else list(self.module.modules())
        self._has_methods = any(inspect.ismethod(v) for m in layers for v in vars(m).values())
        self._lazy = [p for m in layers for p in m.parameters(False) if nn.parameter.is_lazy(p)]

    @property
    def is_lazy(self) -> bool:
        return any(nn.parameter.is_lazy(weight) for weight in self._lazy)

    def materialise(self, x: Inputs) -> None:
        """Give lazy parameters their shapes, from one task's inputs."""
        assert self.module is not None
        modes = {layer: layer.training for layer in self.module.modules()}
        try:
            with torch.no_grad():
                call(self.module.eval(), x)
        finally:
            for layer, mode in modes.items():
                layer.training = mode

    def open(self, order: Order, rule: Rule) -> LoopLearner:
        """Return a copy to adapt to one task."""
        learner: LoopLearner
        if self.describe is not None:
            descent = self.describe()
            learner = DescentCopy(descent, descent.limited(order), rule.site)
        else:
            learner = OwnClone(self.learner, self.update, order, rule)
            if self._has_methods and self.module is not None and learner.module is not None:
                for pair in zip(learner.module.modules(), self.module.modules(), strict=False):
                    rebind(*pair)
        if order is Order.NONE:
            learner.release()
        return learner


def current_order() -> Order:
    """Return the order that the caller's context asks for."""
    if not torch.is_grad_enabled():
        return Order.NONE
    return Order.FIRST if FIRST_ORDER_PASS.get() else Order.SECOND


def _own_update(learner: Any) -> Update:
    switchable = "first_order" in inspect.signature(learner.adapt).parameters

    def update(clone: Any, loss: Tensor, order: Order) -> None:
        if switchable and order is not Order.SECOND:
            clone.adapt(loss, first_order=True)
        else:
            clone.adapt(loss)

    return update
