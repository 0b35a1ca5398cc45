"""The loop learners: one real copy of the model for each task. They work for anything."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustopt._torch.autograd import reach
from robustopt._torch.borrowing import scratch_buffers
from robustopt._torch.cloning import Slots, clone_module, copy_buffers, snapshot
from robustopt._torch.trees import tensors
from robustopt.algorithms.descent import Descent, Order, at_step, descend, release
from robustopt.learner import Change, Learner
from robustopt.objectives import Objective
from robustopt.rule import Rule
from robustopt.site import Site
from robustopt.tasks import Inputs, Scored, call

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
        allowed: The highest order that the caller's context allows.
        originals: The prior's weights that the copy has its own of, by name.
        on_sound: If set, the first update checks that it reads no original, and then calls this.
    """

    task_axes = 0
    needs_second_derivative = True
    on_sound: Callable[[], None] | None = None
    allowed: Order
    originals: dict[str, Tensor]
    _is_stock = False
    _given: Any = None
    _outputs: Any = None
    twin: Any
    module: nn.Module | None
    site: Site

    def __call__(self, x: Inputs) -> Any:
        if not isinstance(x, _AtLayer):
            is_direct = self._is_stock and not isinstance(x, Scored)
            outputs = call(self.twin, x) if is_direct else self.run(lambda twin: call(twin, x))
            self._outputs = outputs if self.on_sound else None
            return outputs
        if self.module is None:
            raise TypeError("attack_layer needs a learner that is, or holds, an nn.Module.")
        layer = self.module.get_submodule(self.site.at(x.x).layer or "")
        with layer.register_forward_hook(lambda _layer, _inputs, output: x.change(output)):
            return self(x.x)

    def start(self, x: Inputs, y: Tensor) -> None:
        self._given = x, y

    def choose_order(self, first_order: bool) -> None:
        """Overrule the learner's own flag, as learn2learn's keyword does."""
        self.order = min(self.allowed, Order.FIRST if first_order else Order.SECOND)

    def check(self, loss: Tensor) -> None:
        """Refuse a loss that reaches the prior's weights other than through their copies."""
        on_sound, self.on_sound = self.on_sound, None
        if on_sound is not None and self.originals:
            copies = _parameters_of(self.twin)
            ends = [*copies.values(), *tensors(self._given)]
            reached, by_loss = (reach([loss], e) for e in (ends, ends + tensors(self._outputs)))
            found = [name for name, weight in self.originals.items() if weight in reached]
            if self._given and (read := [n for n in found if self.originals[n] in by_loss]):
                raise RuntimeError(
                    f"The loss reads {read} from the model, and so gets the prior instead of the "
                    "adapted weights. Pass robustopt.ModelLoss(fn), whose fn(model, x, y) is given "
                    "the adapted model."
                )
            # A loss or a clone of the user's own may mean to read the prior as well.
            is_strict = self._given and isinstance(self, DescentCopy)
            if found := [name for name in found if is_strict or copies.get(name) not in reached]:
                raise RuntimeError(
                    f"The model reaches {found} through a closure or a plain list, so a copy of it "
                    "cannot adapt them. Call those layers as attributes of the module."
                )
        if on_sound is not None:
            on_sound()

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
        if (site := self.site.at(x)).layer is None:
            return site.read(x)
        seen: list[Any] = []
        with torch.no_grad():
            self(_AtLayer(x, lambda y: seen.append(y.clone() if isinstance(y, Tensor) else y)))
        if len(seen) != 1 or not isinstance(seen[0], Tensor):
            raise ValueError(
                f"attack_layer={site.layer!r} must run once in a pass and return one tensor; "
                f"it returned {[type(output).__name__ for output in seen]}."
            )
        return seen[0]

    def altered(self, x: Inputs, change: Change) -> Inputs:
        if (site := self.site.at(x)).layer is None:
            return site.write(x, change(site.read(x)))
        return _AtLayer(x, change)

    def site_gradient(self, x: Inputs, value: Tensor, objective: Objective) -> Tensor:
        with torch.enable_grad():
            value = value.detach().requires_grad_()
            loss = objective.total(self(self.altered(x, lambda _: value.clone())))
            (grad,) = torch.autograd.grad(loss, value, allow_unused=True)
        if grad is None:
            cached = [
                f" {type(layer).__name__} {name!r} has cached=True; turn that off."
                for name, layer in (() if self.module is None else self.module.named_modules())
                if getattr(layer, "cached", False)
            ]
            raise RuntimeError("The model ignores the attacked input." + "".join(cached))
        return grad

    def scratch_buffers(self) -> AbstractContextManager[None]:
        return scratch_buffers() if self._may_have_buffers else nullcontext()

    @cached_property
    def _may_have_buffers(self) -> bool:
        return self.module is None or any(True for _ in self.module.buffers())

    def release(self) -> None:
        """Cut the copy from the prior; from here on adaptation builds no graph."""
        self.order = self.allowed = Order.NONE
        if isinstance(self.twin, nn.Module):
            Slots(self.twin).map(lambda w: w.detach().requires_grad_() if w.grad_fn else w)


class DescentCopy(LoopLearner):
    """The core's own copy of a model whose learner is a `Descent`."""

    def __init__(self, descent: Descent, order: Order, site: Site) -> None:
        self.order, self.allowed, self.site = descent.limited(order), order, site
        self.descent, layers = descent, list(descent.module.modules())
        # torch's own layers checkpoint nothing, so their passes need no snapshot.
        self._is_stock = all(type(m).__module__.startswith("torch.nn.modules.") for m in layers)
        self.twin = self.module = clone_module(descent.module)
        self._slots = Slots(self.twin, descent.rates)
        self.originals = dict(zip(self._slots.names, self._slots, strict=True))
        self._rates = [[rates[name] for name in self.originals] for rates in descent.schedule]
        self.weights = self.prior = [weight.clone().requires_grad_() for weight in self._slots]
        self._start, self.is_solved = descent.start, descent.is_solved
        # A pass may write to a weight, as an embedding with max_norm does. A frozen one is shared.
        others = {n: w for n, w in descent.module.named_parameters() if n not in descent.rates}
        if others and not any(getattr(m, "max_norm", None) for m in layers):
            others = {name: weight for name, weight in others.items() if weight.requires_grad}
        if others:
            Slots(self.twin, others).map(torch.clone)

    @property
    def needs_second_derivative(self) -> bool:  # type: ignore[override]
        return self.order is Order.SECOND and not self.is_solved

    @property
    def weights(self) -> list[Tensor]:
        return list(self._slots)

    @weights.setter
    def weights(self, weights: list[Tensor]) -> None:
        self._slots.fill(weights)

    def start(self, x: Inputs, y: Tensor) -> None:
        super().start(x, y)
        start, self._start = self._start, None
        if start is not None:
            values = self.run(lambda twin: start(twin, unscored(x), y))
            weights = dict(zip(self._slots.names, self.weights, strict=True))
            self.weights = self.prior = begun(weights, values, self.order)

    def adapt(self, loss: Tensor) -> None:
        self.check(loss)
        ways = self.directions(loss, retain_graph=False)
        stepped = descend(self.weights, ways, at_step(self._rates, self.step))
        self.weights = [release(w) for w in stepped] if self.order is Order.NONE else stepped

    def release(self) -> None:
        super().release()
        copy_buffers(self.twin)
        self.prior = [release(weight) for weight in self.prior]


class OwnClone(LoopLearner):
    """A learner's own ``clone()``, adapted by its own rule.

    Args:
        learner: The learner to clone.
        update: Takes one inner step on the clone.
        order: How much of the adaptation the meta-gradient sees.
        rule: What will be asked of the clone.
    """

    def __init__(self, learner: Any, update: Update, order: Order, rule: Rule) -> None:
        self.twin, self.site = learner.clone(), rule.site
        self.order = self.allowed = order
        self._learner, self._update = learner, update
        if rule.prior_weight:
            # A leaf is a learner's own copy, which it will overwrite in place.
            self.prior = [w.detach().clone() if w.is_leaf else w for w in self.weights]

    @cached_property
    def originals(self) -> dict[str, Tensor]:  # type: ignore[override]
        shared = set(_parameters_of(self.twin).values())
        return {n: w for n, w in _parameters_of(self._learner).items() if w not in shared}

    def choose_order(self, first_order: bool) -> None:
        super().choose_order(first_order)
        if hasattr(self.twin, "first_order"):
            self.twin.first_order = False  # The order says when an update is first-order.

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
        self.check(loss)
        self._update(self.twin, loss, self.order)
        torch.clear_autocast_cache()  # The update may have been in place.
        if self.order is Order.NONE and not getattr(self._update, "needs_history", False):
            self.release()

    def ends(self) -> tuple[list[Tensor], list[Tensor]]:
        return list(_slots(self._learner)), self.weights


def unscored(x: Inputs) -> Inputs:
    """Return attacked inputs on which the model gives its outputs, and not a `ModelLoss`."""
    if isinstance(x, _AtLayer):
        return x._replace(x=unscored(x.x))
    return x.x if isinstance(x, Scored) else x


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


def _parameters_of(learner: Any) -> dict[str, Tensor]:
    return {} if (module := model_of(learner)) is None else dict(module.named_parameters())


def _slots(learner: Any) -> Slots:
    if (module := model_of(learner)) is None:
        raise TypeError(
            f"prior_weight and inner_radius need the weights of {type(learner).__name__}. "
            "Make it an nn.Module, or keep the model in its `module` attribute."
        )
    return Slots(module)
