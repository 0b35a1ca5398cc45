"""The loop learners: one real copy of the model for each task. They work for anything."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustopt._torch.borrowing import scratch_buffers
from robustopt._torch.cloning import Slots, clone_module, copy_buffers, snapshot
from robustopt.algorithms.descent import Descent, Order, at_step, descend, release
from robustopt.objectives import Objective
from robustopt.rule import Change, Learner, Rule, Site
from robustopt.tasks import Inputs, call

Update = Callable[[Any, Tensor, Order], None]
"""``update(clone, loss, order)`` takes one inner step on a learner's own clone.

If it has a true ``needs_history``, the steps stay in one graph even where no meta-gradient follows.
"""


class _AtLayer(NamedTuple):
    """Inputs, and what to do to the output of the attacked layer."""

    x: Inputs
    change: Callable[[Any], Any]


class LoopLearner(Learner):
    """A copy of the model for one task.

    Attributes:
        twin: The copy, which is called.
        module: The model inside the copy, if it is a torch module.
    """

    task_axes = 0
    twin: Any
    module: nn.Module | None
    site: Site

    def __call__(self, x: Inputs) -> Any:
        if not isinstance(x, _AtLayer):
            return self.run(lambda twin: call(twin, x))
        if self.module is None:
            raise TypeError("attack_layer needs a learner that is, or holds, an nn.Module.")
        layer = self.module.get_submodule(self.site.layer or "")
        with layer.register_forward_hook(lambda _layer, _inputs, output: x.change(output)):
            return self(x.x)

    def run(self, function: Callable[[Any], Any]) -> Any:
        """Apply a function to the copy as it is now, whatever becomes of its weights later."""
        twin = self.twin
        if isinstance(twin, nn.Module):
            with snapshot(twin) as frozen:
                return function(frozen)
        if (module := self.module) is None:
            return function(twin)
        try:
            with snapshot(module) as twin.module:
                return function(twin)
        finally:
            twin.module = module

    def at_site(self, x: Inputs) -> Tensor:
        if self.site.layer is None:
            return self.site.read(x)
        seen: list[Any] = []
        with torch.no_grad():
            self(_AtLayer(x, lambda y: seen.append(y.clone() if isinstance(y, Tensor) else y)))
        if len(seen) != 1 or not isinstance(seen[0], Tensor):
            raise ValueError(
                f"attack_layer={self.site.layer!r} must run once in a pass and return one tensor; "
                f"it returned {[type(output).__name__ for output in seen]}."
            )
        return seen[0]

    def altered(self, x: Inputs, change: Change) -> Inputs:
        if self.site.layer is None:
            return self.site.write(x, change(self.site.read(x)))
        return _AtLayer(x, change)

    def site_gradient(self, x: Inputs, value: Tensor, objective: Objective) -> Tensor:
        with torch.enable_grad():
            value = value.detach().requires_grad_()
            loss = objective.total(self(self.altered(x, lambda _: value.clone())))
            (slope,) = torch.autograd.grad(loss, value, allow_unused=True)
        if slope is None:
            cached = [
                f" {type(layer).__name__} {name!r} has cached=True; turn that off."
                for name, layer in (self.module or nn.Identity()).named_modules()
                if getattr(layer, "cached", False)
            ]
            raise RuntimeError("The model ignores the attacked input." + "".join(cached))
        return slope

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


class DescentCopy(LoopLearner):
    """The core's own copy of a model whose learner is a `Descent`."""

    def __init__(self, descent: Descent, order: Order, site: Site) -> None:
        self.order, self.site = order, site
        self.twin = self.module = clone_module(descent.module)
        self._slots = Slots(self.twin, descent.rates)
        self._originals = dict(zip(self._slots.names, self._slots, strict=True))
        self._rates = [[rates[name] for name in self._originals] for rates in descent.schedule]
        self.weights = self.prior = [weight.clone() for weight in self._slots]
        self._start, self.is_solved = descent.start, descent.is_solved
        # A pass may write to any weight, as an embedding with max_norm does.
        others = dict(descent.module.named_parameters()).keys() - descent.rates.keys()
        if others:
            Slots(self.twin, others).map(torch.clone)

    @property
    def weights(self) -> list[Tensor]:
        return list(self._slots)

    @weights.setter
    def weights(self, weights: list[Tensor]) -> None:
        self._slots.fill(weights)

    def start(self, x: Inputs, y: Tensor) -> None:
        start, self._start = self._start, None
        if start is not None:
            values = self.run(lambda twin: start(twin, x, y))
            weights = dict(zip(self._slots.names, self.weights, strict=True))
            self.weights = self.prior = begun(weights, values, self.order)

    def adapt(self, loss: Tensor) -> None:
        weights, second_order = self.weights, self.order is Order.SECOND
        keep = second_order or bool(self._originals)
        slopes = torch.autograd.grad(
            loss, weights, create_graph=second_order, retain_graph=keep, allow_unused=True
        )
        if self._originals:
            self._check_unused(loss, slopes)
        stepped = descend(weights, slopes, at_step(self._rates, self.step))
        self.weights = [release(w) for w in stepped] if self.order is Order.NONE else stepped

    def release(self) -> None:
        super().release()
        copy_buffers(self.twin)
        self.prior = [release(weight) for weight in self.prior]

    def _check_unused(self, loss: Tensor, slopes: Sequence[Tensor | None]) -> None:
        """Make sure, once, that weights without a slope are unused rather than bypassed."""
        originals, self._originals = self._originals, {}
        idle = {n: w for (n, w), s in zip(originals.items(), slopes, strict=True) if s is None}
        if not idle:
            return
        used = torch.autograd.grad(loss, list(idle.values()), retain_graph=True, allow_unused=True)
        if bypassed := [name for name, slope in zip(idle, used, strict=True) if slope is not None]:
            raise RuntimeError(
                f"The model reaches {bypassed} through a closure or a plain list, so a copy of it "
                "cannot adapt them. Call those layers as attributes of the module."
            )


class OwnClone(LoopLearner):
    """A learner's own ``clone()``, adapted by its own rule.

    Args:
        learner: The learner to clone.
        update: Takes one inner step on the clone.
        order: How much of the adaptation the meta-gradient sees.
        rule: What will be asked of the clone.
    """

    def __init__(self, learner: Any, update: Update, order: Order, rule: Rule) -> None:
        self.twin, self.order, self.site = learner.clone(), order, rule.site
        self._learner, self._update = learner, update
        if rule.prior_weight:
            # A leaf is a learner's own copy, which it will overwrite in place.
            self.prior = [w.detach().clone() if w.is_leaf else w for w in self.weights]

    @property
    def module(self) -> nn.Module | None:  # type: ignore[override]
        return model_of(self.twin)

    @property
    def weights(self) -> list[Tensor]:
        return list(_slots(self.twin))

    @weights.setter
    def weights(self, weights: list[Tensor]) -> None:
        _slots(self.twin).fill(weights)

    def run(self, function: Callable[[Any], Any]) -> Any:
        with self.scratch_buffers() if self.order is Order.NONE else nullcontext():
            return super().run(function)

    def adapt(self, loss: Tensor) -> None:
        self._update(self.twin, loss, self.order)
        if self.order is Order.NONE and not getattr(self._update, "needs_history", False):
            self.release()

    def ends(self) -> tuple[list[Tensor], list[Tensor]]:
        return list(_slots(self._learner)), self.weights


def begun(weights: dict[str, Tensor], values: Any, order: Order) -> list[Tensor]:
    """Return the weights, with those that begin at a function of the support set replaced.

    Each comes back as a new tensor, so that no inner gradient reaches one through another.
    """
    if unknown := values.keys() - weights.keys():
        raise ValueError(f"start returned {sorted(unknown)}, but only {[*weights]} are adapted.")
    return [
        w.view_as(w) if w.requires_grad and order is not Order.NONE else w.detach().requires_grad_()
        for w in (weights | values).values()
    ]


def model_of(learner: Any) -> nn.Module | None:
    """Find the model in a learner: its ``module``, as in learn2learn, or the learner itself."""
    candidates = (getattr(learner, "module", None), learner)
    return next((found for found in candidates if isinstance(found, torch.nn.Module)), None)


def _slots(learner: Any) -> Slots:
    if (module := model_of(learner)) is None:
        raise TypeError(
            f"prior_weight and inner_radius need the weights of {type(learner).__name__}. "
            "Make it an nn.Module, or keep the model in its `module` attribute."
        )
    return Slots(module)
