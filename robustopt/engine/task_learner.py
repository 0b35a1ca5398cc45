"""The copy of a learner that the user's own loop adapts to one task."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from robustopt._torch.borrowing import LENDER
from robustopt._torch.exporting import standalone
from robustopt._torch.trees import tree_map
from robustopt.algorithms.descent import Order
from robustopt.algorithms.reptile import Reptile
from robustopt.engine.wrapped import Wrapped
from robustopt.learners.loop import LoopLearner
from robustopt.objectives import Loss, ModelLoss, Objective, posed
from robustopt.rule import Rule
from robustopt.tasks import Inputs, Ragged, is_graph, plain, tensors


class TaskLearner:
    """What `AdversarialAdapter.clone` returns. Call it like the model.

    Other attributes, such as ``parameters()`` and ``eval()``, are those of the adapted copy.
    """

    def __init__(
        self, wrapped: Wrapped, rule: Rule, loss: Loss, order: Order, first_order: bool | None
    ) -> None:
        self._wrapped = wrapped
        self._rule = rule
        self._loss = loss
        self._order, self._first_order = order, first_order
        self._is_adapted = False
        self._learner: LoopLearner | None = None
        if not wrapped.is_lazy:
            self.opened(None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        learner = self.opened(None if args and kwargs else kwargs or args)
        # Before adapt_to, this may be a pass that `adapt` will differentiate twice.
        with self._wrapped.kernels(None if self._is_adapted else learner):
            return learner.run(lambda twin: twin(*args, **kwargs))

    def adapt_to(self, x: Inputs, y: Any) -> "TaskLearner":
        """Take all the adapter's steps on a support set, and return this learner.

        Under ``torch.no_grad()`` it builds no graph, so memory does not grow with the steps.

        Args:
            x: The model's input, a tuple of its positional inputs or a mapping of its keywords.
            y: The targets.
        """
        if isinstance(y, list | tuple) and not tensors(y):
            raise TypeError(f"Give the targets as a tensor, with classes numbered from 0, not {y}.")
        x, y = plain(x), plain(y)
        learner, tracked = self.opened(x), torch.is_grad_enabled()
        with inner_gradients(), self._wrapped.kernels(learner):
            if not tracked:
                learner.release()
                x, y = usable((x, y))
            x, loss = posed(self._loss, x, y)
            self._rule.adapt(learner, x, Objective(loss, y), self._rule.query_adversary)
        self._is_adapted = True
        return self

    def adapt(self, loss: Tensor, first_order: bool | None = None, **_: Any) -> None:
        """Take one step down any loss of this copy's, where the adapter has no adversary.

        learn2learn's ``allow_unused`` and ``allow_nograd`` are accepted, and always hold.
        """
        descent = self.opened(None).descent
        needs_samples = self._rule.adversary is not None or self._rule.reads_weights
        if needs_samples or (descent and descent.penalty):
            raise TypeError(
                "A loss alone leaves the adversary no samples to attack. Replace the inner loop "
                "with learner.adapt_to(support_x, support_y), which takes all the steps."
            )
        learner = self.opened(None)
        order, flag = learner.order, getattr(learner.twin, "first_order", False)
        try:
            if first_order is not None:
                learner.choose_order(first_order)
            learner.adapt(loss)
        finally:
            learner.order = order
            if flag:
                learner.twin.first_order = flag
        learner.step += 1

    def meta_loss(self, x: Inputs = None, y: Any = None, *, return_outputs: bool = False) -> Any:
        """Return the learner's meta-objective: the query loss, or Reptile's distance.

        Args:
            x: The queries. They are attacked as the adapter says.
            y: Their targets.
            return_outputs: Return the loss and the outputs on the clean queries.
        """
        x, learner, objective = plain(x), self.opened(x), self._wrapped.objective
        if objective is not None:
            loss = objective(*learner.ends())
            with learner.scratch_buffers():
                outputs = learner(x) if return_outputs else None
        elif y is None and not isinstance(self._loss, ModelLoss):
            raise TypeError("meta_loss needs the query inputs and targets.")
        else:
            tracked = torch.is_grad_enabled()
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(tracked),
                self._wrapped.kernels(),
            ):
                x, y = usable((x, plain(y)))
                scored, of_outputs = posed(self._loss, x, y)
                with inner_gradients() if scored is not x else nullcontext():
                    loss, outputs = self._rule.query_loss(learner, scored, Objective(of_outputs, y))
                if scored is not x:
                    with learner.scratch_buffers():
                        outputs = learner(x) if return_outputs else None
                    loss = loss if tracked else loss.detach()
        prior = self._wrapped.learner
        if (
            isinstance(prior, Reptile)
            and prior.carry_state
            and loss.requires_grad
            and not LENDER.get()
        ):
            loss.register_hook(lambda _: prior.set_extra_state(learner.twin.get_extra_state()))
        return (loss, outputs) if return_outputs else loss

    def export(self) -> nn.Module:
        """Return the adapted model as an ordinary module of its own, in the mode that it is in.

        Frozen weights, such as the base under LoRA, take no more memory until either side changes
        or saves them.
        """
        if self.module is None:
            raise TypeError("export() needs a learner that is, or holds, an nn.Module.")
        return standalone(self.module)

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
            if self._first_order is not None:
                self._learner.choose_order(self._first_order)
            if isinstance(twin := self._learner.twin, Reptile):
                # The copy keeps its carried state to itself until its meta-loss is backpropagated.
                twin.set_extra_state(twin.get_extra_state())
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

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Ragged):
            return Ragged(usable(leaf.values))
        if is_graph(leaf):
            return copy.copy(leaf).apply(own)
        return leaf.clone() if isinstance(leaf, Tensor) and leaf.is_inference() else leaf

    return tree_map(own, values)
