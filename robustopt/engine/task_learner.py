"""The copy of a learner that the user's own loop adapts to one task."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from robustopt._torch.trees import tree_map_only
from robustopt._torch.witness import show
from robustopt.algorithms.descent import Order
from robustopt.engine.wrapped import Wrapped
from robustopt.learners.loop import LoopLearner
from robustopt.objectives import Loss, Objective
from robustopt.rule import Rule
from robustopt.tasks import Inputs


class TaskLearner:
    """What `AdversarialAdapter.clone` returns. Call it like the model.

    Other attributes, such as ``parameters()`` and ``eval()``, are those of the adapted copy.
    """

    def __init__(self, wrapped: Wrapped, rule: Rule, loss: Loss, order: Order) -> None:
        self._wrapped = wrapped
        self._rule = rule
        self._loss = loss
        self._order = order
        self._learner: LoopLearner | None = None
        if not wrapped.is_lazy:
            self.opened(None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and kwargs:
            return self.opened(None).run(lambda twin: twin(*args, **kwargs))
        return self.opened(kwargs or args)(kwargs or args)

    def adapt_to(self, x: Inputs, y: Tensor) -> "TaskLearner":
        """Take all the adapter's steps on a support set, and return this learner.

        Under ``torch.no_grad()`` it builds no graph, so memory does not grow with the steps.

        Args:
            x: The model's input, a tuple of its positional inputs or a dict of its keywords.
            y: The targets.
        """
        show(x, y)
        learner, tracked = self.opened(x), torch.is_grad_enabled()
        if tracked:
            with self._wrapped.kernels():
                self._rule.adapt(learner, x, Objective(self._loss, y), self._rule.query_adversary)
            return self
        with inner_gradients():
            learner.release()
            return self.adapt_to(*usable((x, y)))

    def meta_loss(self, x: Inputs = None, y: Tensor | None = None) -> Tensor:
        """Return the learner's meta-objective: the query loss, or Reptile's distance."""
        learner, objective = self.opened(x), self._wrapped.objective
        if objective is not None:
            return objective(*learner.ends())
        if y is None:
            raise TypeError("meta_loss needs the query inputs and targets.")
        return self._rule.query_loss(learner, x, Objective(self._loss, y))

    def adapt(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "A loss alone leaves the adversary no samples to attack. Replace the inner loop with "
            "learner.adapt_to(support_x, support_y), which takes all the steps."
        )

    @property
    def module(self) -> Any:
        """The adapted model."""
        return self.opened(None).module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.opened(None).twin, name)

    def opened(self, x: Inputs) -> LoopLearner:
        """Return the copy. A lazy model is copied once it has seen inputs."""
        if self._learner is None:
            with inner_gradients():
                if self._wrapped.is_lazy:
                    if x is None:
                        raise RuntimeError("The model has lazy parameters: call adapt_to first.")
                    self._wrapped.materialise(x)
                self._learner = self._wrapped.open(self._order, self._rule)
        return self._learner


@contextmanager
def inner_gradients() -> Iterator[None]:
    """Allow the inner gradients, also where the caller has turned autograd off."""
    if torch.is_grad_enabled():
        yield
        return
    with torch.inference_mode(False), torch.enable_grad():
        yield


def usable(values: Any) -> Any:
    """Copy the tensors that were made in inference mode, which autograd may not keep."""
    return tree_map_only(Tensor, lambda t: t.clone() if t.is_inference() else t, values)
