"""The loop learners: one real copy of the model for each task. They work for anything."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from robustopt._torch.borrowing import scratch_buffers
from robustopt._torch.cloning import Slots, clone_module
from robustopt.algorithms.descent import Descent, Order, release
from robustopt.learners.base import DescentLearner, Learner
from robustopt.tasks import Inputs, call

Update = Callable[[Any, Tensor, Order], None]
"""``update(clone, loss, order)`` takes one inner step on a learner's own clone."""


class LoopLearner(Learner):
    """A copy of the model for one task.

    Attributes:
        twin: The copy, which is called.
        module: The model inside the copy, if it is a torch module.
    """

    task_axes = 0
    twin: Any
    module: nn.Module | None

    def __call__(self, x: Inputs) -> Tensor:
        if self.order is not Order.NONE:
            return call(self.twin, x)
        with self.scratch_buffers():
            return call(self.twin, x)

    def scratch_buffers(self) -> AbstractContextManager[None]:
        return scratch_buffers() if self._may_have_buffers else nullcontext()

    @cached_property
    def _may_have_buffers(self) -> bool:
        return self.module is None or any(True for _ in self.module.buffers())

    def release(self) -> None:
        """Cut the copy from the prior; from here on adaptation builds no graph."""
        self.order = Order.NONE
        if isinstance(self.twin, nn.Module):
            Slots(self.twin).map(lambda w: w.detach().requires_grad_() if w.grad_fn else w)


class DescentCopy(LoopLearner, DescentLearner):
    """The core's own copy of a model whose learner is a `Descent`."""

    def __init__(self, descent: Descent, order: Order) -> None:
        self.order = order
        self.twin = self.module = clone_module(descent.module)
        self._slots = Slots(self.twin, descent.rates)
        self.originals = dict(zip(self._slots.names, self._slots, strict=True))
        self.rates = [descent.rates[name] for name in self.originals]
        self.weights = self.prior = [weight.clone() for weight in self._slots]
        self._start = descent.start

    def start(self, x: Inputs, y: Tensor) -> None:
        start, self._start = self._start, None
        if start is not None:
            self._begin_at(self._slots.names, start(self.twin, x, y))

    @property
    def weights(self) -> list[Tensor]:
        return list(self._slots)

    @weights.setter
    def weights(self, weights: list[Tensor]) -> None:
        self._slots.fill(weights)

    def release(self) -> None:
        super().release()
        self.prior = [release(weight) for weight in self.prior]


class OwnClone(LoopLearner):
    """A learner's own ``clone()``, adapted by its own rule.

    Args:
        twin: The clone.
        update: Takes one inner step on it.
        order: How much of the adaptation the meta-gradient sees.
        keep_prior: Whether `prior` will be read, since keeping it may cost a copy.
    """

    def __init__(self, twin: Any, update: Update, order: Order, keep_prior: bool) -> None:
        self.twin = twin
        self.order = order
        self._update = update
        if keep_prior:
            # A leaf is a learner's own copy, which it will overwrite in place.
            self.prior = [w.detach().clone() if w.is_leaf else w for w in self.weights]

    @property
    def module(self) -> nn.Module | None:  # type: ignore[override]
        return model_of(self.twin)

    @property
    def weights(self) -> list[Tensor]:
        return list(self._slots())

    @weights.setter
    def weights(self, weights: list[Tensor]) -> None:
        self._slots().fill(weights)

    def adapt(self, loss: Tensor) -> None:
        self._update(self.twin, loss, self.order)
        if self.order is Order.NONE:
            self.release()

    def _slots(self) -> Slots:
        if self.module is None:
            raise TypeError(
                f"prior_weight and inner_radius need the weights of {type(self.twin).__name__}. "
                "Make it an nn.Module, or keep the model in its `module` attribute."
            )
        return Slots(self.module)


def model_of(learner: Any) -> nn.Module | None:
    """Find the model in a learner: its ``module``, as in learn2learn, or the learner itself."""
    candidates = (getattr(learner, "module", None), learner)
    return next((found for found in candidates if isinstance(found, torch.nn.Module)), None)
