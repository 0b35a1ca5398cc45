"""What the core knows about a wrapped meta-learner, gathered once from the hooks."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from robustopt._torch.cloning import rebind
from robustopt._torch.kernels import Kernels
from robustopt._torch.modules import has_hooks
from robustopt.algorithms.descent import FIRST_ORDER_PASS, Order
from robustopt.batching.cache import TraceCache
from robustopt.extension.discovery import registry
from robustopt.learners.loop import DescentCopy, LoopLearner, OwnClone, Update, model_of
from robustopt.rule import Rule
from robustopt.tasks import Inputs, call

_UNWATCHED = 15
"""After a copy has been watched and found sound, this many go without that cost."""


class Wrapped:
    """A meta-learner, with the plugins' answers about it.

    Attributes:
        describe: Returns its `Descent`; None if it adapts in some other way.
        objective: Its meta-objective, if that is not the query loss.
        traces: What has been traced of its model. That outlasts a change of settings.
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
        self.traces = TraceCache()
        (describe, describer), (update, updater) = (hook(n, learner) for n in ("descent", "update"))
        # A plugin that brings an update of its own means it to be used.
        overruled = (
            describer and updater and updater.plugin is not describer.plugin and not updater.trylast
        )
        self.describe: Any = None if overruled else describe
        self.objective = hook("objective", learner)[0]
        self.update = update or _own_update(learner)
        layers = [] if self.module is None else list(self.module.modules())
        self._kernels = Kernels(any(isinstance(layer, nn.RNNBase) for layer in layers))
        self._unwatched = dict.fromkeys(Order, 0)
        self._has_methods = any(
            inspect.ismethod(v) or key == "forward" for m in layers for key, v in vars(m).items()
        )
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

    def has_hooks(self) -> bool:
        return self.module is not None and any(map(has_hooks, self.module.modules()))

    def kernels(self, adapting: LoopLearner | None = None) -> AbstractContextManager[None]:
        """Return the context of a pass. That of an adapting copy may be differentiated twice."""
        if adapting is None:
            return self._kernels(False)
        return self._kernels(adapting.needs_second_derivative, adapting.on_sound is not None)

    def open(self, order: Order, rule: Rule) -> LoopLearner:
        """Return a copy to adapt to one task."""
        learner: LoopLearner
        if self.describe is not None:
            learner = DescentCopy(self.describe(), order, rule.site)
        else:
            learner = OwnClone(self.learner, self.update, order, rule)
            if self._has_methods and self.module is not None and learner.module is not None:
                for pair in zip(learner.module.modules(), self.module.modules(), strict=False):
                    rebind(*pair)
        if order is Order.NONE:
            learner.release()
        self._unwatched[order] -= 1
        if self._unwatched[order] < 0:
            learner.on_sound = lambda: self._unwatched.update({order: _UNWATCHED})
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
