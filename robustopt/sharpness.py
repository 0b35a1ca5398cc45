"""Sharpness-aware meta-updates around any torch optimizer."""

import math
import sys
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import torch
from torch import Tensor
from torch.optim import Optimizer

from robustopt._torch import optimizers
from robustopt._torch.borrowing import setting
from robustopt._torch.distributed import average_gradients
from robustopt.adversaries import uphill
from robustopt.algorithms.descent import FIRST_ORDER_PASS
from robustopt.engine.replaying import TwoPasses
from robustopt.extension.settings import Defaulted

T = TypeVar("T")
Gradients = list[Tensor | None]

_TWICE = "A sharpness-aware update must run the tasks twice."


class SharpnessMetaOptimizer(Defaulted, Optimizer):
    """Now and then, take the meta-gradient at the worst point near the prior (Eqs. 2 and 5).

    A coin decides each update. On heads the tasks are run twice: once to find the uphill direction
    ``g``, and once at ``theta + rho T^2 g / |T g|``. The wrapped optimizer applies that second
    gradient to the unshifted weights. The second pass repeats the first one's random draws and
    leaves buffers alone. Parameter groups and state are the wrapped optimizer's own.

    The first update runs twice whatever the coin says, to check that the caller's code can. An
    update whose gradient is not finite is skipped with a warning.

    Args:
        optimizer: The optimizer that takes the steps.
        radius: Size of the neighbourhood, rho. A group's own ``"radius"`` overrides it.
        probability: Chance that an update is sharpness-aware, eta.
        direction: ``"first-order"`` is Eq. 5, the query gradients at the adapted weights.
            ``"meta-gradient"`` is standard SAM, and what learners outside an
            `AdversarialAdapter` always get.
        adaptive: ``T`` is 1 by default. With True it is the size of each single weight (ASAM),
            and with ``"norm"`` that of each parameter, so that the radius is a share of it.
        per_group: Normalise each parameter group's direction alone, as independent `Runs` need.
        distributed: Average gradients over the processes of ``torch.distributed``.
        seed: Seeds the coin. Processes that train together need the same one.

    Attributes:
        repeating: True during the second pass, when a loop should not count its metrics again.
    """

    @pydantic.validate_call(config={"arbitrary_types_allowed": True, "allow_inf_nan": False})
    def __init__(
        self,
        optimizer: Optimizer,
        *,
        radius: pydantic.NonNegativeFloat = 0.05,
        probability: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.01,
        direction: Literal["first-order", "meta-gradient"] = "first-order",
        adaptive: bool | Literal["norm"] = False,
        per_group: bool = False,
        distributed: bool = False,
        seed: int = 0,
    ) -> None:
        self.optimizer = optimizer
        self.radius = radius
        self.probability = probability
        self.direction = direction
        self.adaptive = adaptive
        self.per_group = per_group
        self.distributed = distributed
        self.repeating = False
        self._coin = torch.Generator().manual_seed(seed)
        self._replayed = self._checked = False
        self._replay: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self._spent: set[Any] = set()
        self._idle: set[Any] | None = None
        # This sets up torch's hooks as __init__ would, without making new parameter groups.
        super().__setstate__({"defaults": optimizer.defaults})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def replay(self, tasks: Iterable[T]) -> Iterator[T]:
        """Yield the tasks of one update: once, or twice if it is sharpness-aware.

        Call ``backward()`` inside the loop and `step` after it. Gradients add to ``.grad`` as
        usual, and the weights are back in place however the loop ends.
        """
        self._abandon_replay()
        passes = self._passes(tasks, self._flip(), None if self._checked else sys._getframe(1))
        self._replay = weakref.ref(passes)
        return passes

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, after a `replay` or from a closure.

        Args:
            closure: Calls ``backward()`` and returns the loss. It may run twice, so draw the tasks
                outside it. Gradients that the last step left untouched are cleared first; others
                are added to.

        Returns:
            What the closure returned at the unshifted weights.
        """
        if self._abandon_replay():
            raise RuntimeError("step() came before the end of replay(). Call it after the loop.")
        if closure is None:
            self._require_replay()
            result = self.optimizer.step() if self._is_finite() else None
        else:
            for weight in self._weights():
                if optimizers.stamp(weight.grad) in self._spent:
                    weight.grad = None
            earlier, sharp = self._gradients(), self._flip()

            def evaluate() -> Any:
                self._put(earlier)  # A line search calls this many times.
                with closing(self._passes([closure], sharp, None)) as passes:
                    results = [run() for run in passes]
                self._is_finite()
                return results[0]

            result = self.optimizer.step(evaluate)
        self._replayed, self._idle = False, None
        # Holding the gradients keeps their ids from being used again.
        self._last, self._spent = [weight.grad for weight in self._weights()], self._stamps()
        return result

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state, with the coin's in the first group."""

        def make() -> dict[str, Any]:
            state = self.optimizer.state_dict()
            state["param_groups"][0]["coin"] = self._coin.get_state()
            return state

        return optimizers.saving(self, make)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class, or one that the wrapped optimizer saved alone."""

        def load(state: dict[str, Any]) -> None:
            coin = state.pop("coin", None)
            self.optimizer.load_state_dict(state)
            if (coin := self.param_groups[0].pop("coin", coin)) is not None:
                self._coin.set_state(coin.cpu())

        optimizers.loading(self, state_dict, load)

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "step"}
        return {**state, "coin": self._coin.get_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SharpnessMetaOptimizer.__init__(self, state["optimizer"])
        self._coin.set_state(state.pop("coin"))
        vars(self).update(state)

    def _flip(self) -> bool:
        return bool(self.probability and torch.rand((), generator=self._coin) < self.probability)

    def _passes(self, tasks: Iterable[T], sharp: bool, caller: Any) -> Generator[T, None, None]:
        self._replayed, self._idle = True, None
        checking = bool(self.probability) and not self._checked
        if not (sharp or checking):
            before = self._stamps()
            yield from tasks
            is_idle = before == self._stamps()
        else:
            passes = TwoPasses(tasks, checking, caller if self.probability < 1 else None)
            if not (
                is_idle := (yield from self._sharp(passes) if sharp else self._rehearsed(passes))
            ):
                passes.check_tallies()
            self._checked = True
        if self.distributed:
            average_gradients(self._weights())
        self._idle = self._stamps() if is_idle else None

    def _sharp(self, passes: TwoPasses[T]) -> Generator[T, None, bool]:
        """Find the way uphill, and take the gradient there. Say if the passes gave none."""
        earlier = self._gradients()
        self.zero_grad()
        try:
            first_order = setting(FIRST_ORDER_PASS, self.direction == "first-order")
            with first_order, optimizers.others_untouched(self._weights()):
                yield from passes.first()
            is_idle = not self._stamps()
            if self.distributed:
                average_gradients(self._weights())
            slopes = [weight.grad for weight in self._weights()]
        finally:
            self._put(earlier)
        with self._uphill(slopes), self._repeating():
            yield from passes.second()
        return is_idle

    def _rehearsed(self, passes: TwoPasses[T]) -> Generator[T, None, bool]:
        """Make an ordinary update, and then a second pass that counts for nothing."""
        earlier, before = self._gradients(), self._stamps()
        yield from passes.first()
        is_idle, found = before == self._stamps(), self._gradients()
        self._put(earlier)
        try:
            with self._repeating(), optimizers.others_untouched(self._weights()):
                yield from passes.second()
            passes.check_gradients(found, self._gradients())
        finally:
            self._put(found)
        return is_idle

    @contextmanager
    def _repeating(self) -> Iterator[None]:
        try:
            self.repeating = True
            yield
        finally:
            self.repeating = False

    @contextmanager
    def _uphill(self, slopes: Gradients) -> Iterator[None]:
        """Shift the weights along the slopes; at the end, restore them from copies."""
        ways = {
            w: s.to_dense() for w, s in zip(self._weights(), slopes, strict=True) if s is not None
        }
        originals = {weight: weight.detach().clone() for weight in ways}
        try:
            groups = self.param_groups
            for together in [[group] for group in groups] if self.per_group else [groups]:
                self._shift(together, ways)
            yield
        finally:
            with torch.no_grad():
                for weight, original in originals.items():
                    weight.copy_(original)

    @torch.no_grad()
    def _shift(self, groups: list[dict[str, Any]], slopes: dict[Tensor, Tensor]) -> None:
        """Add ``rho T^2 g / |T g|``."""
        unit: Any = {False: lambda _: 1, True: Tensor.abs, "norm": Tensor.norm}[self.adaptive]
        moved = [(w, unit(w), group) for group in groups for w in group["params"] if w in slopes]
        ways = uphill([size * slopes[weight] for weight, size, _ in moved]) if moved else []
        for (weight, size, group), way in zip(moved, ways, strict=True):
            weight.add_(size * way, alpha=group.get("radius", self.radius))

    def _weights(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def _gradients(self) -> Gradients:
        return [None if weight.grad is None else weight.grad.clone() for weight in self._weights()]

    def _put(self, gradients: Gradients) -> None:
        for weight, slope in zip(self._weights(), gradients, strict=True):
            weight.grad = None if slope is None else slope.clone()

    def _stamps(self) -> set[Any]:
        return {optimizers.stamp(weight.grad) for weight in self._weights()} - {None}

    def _largest_slope(self) -> float:
        slopes = [w.grad for w in self._weights() if w.grad is not None and w.numel()]
        slopes = [s.to_dense() if s.is_sparse else s for s in slopes if not s.is_meta]
        return float(torch.nn.utils.get_total_norm(slopes, math.inf))

    def _is_finite(self) -> bool:
        """Drop the gradients if any of them is not finite."""
        if math.isfinite(self._largest_slope()):
            return True
        message = "The gradient is not finite, so this update is skipped."
        warnings.warn(
            f"{message} If that recurs, lower the rates or the radius.", RuntimeWarning, 4
        )
        self.zero_grad()
        return False

    def _require_replay(self) -> None:
        if not self.probability:
            return
        if self._idle is not None and self._idle != self._stamps():
            raise RuntimeError(f"{_TWICE} Call backward() inside the replay() loop, not after it.")
        # Checkpointing tools take a step on gradients of zero, to make the optimizer's state.
        if self._replayed or (self._stamps() and not self._largest_slope()):
            return
        remedy = "Loop over optimizer.replay(tasks) before step(), or pass step() a closure."
        if not optimizers.is_scaler_calling():
            raise RuntimeError(f"{_TWICE} {remedy}")
        message = f"{_TWICE} A GradScaler passes no closure, so these updates are ordinary ones."
        warnings.warn(
            f"{message} Use bfloat16, or loop over optimizer.replay(tasks).", stacklevel=3
        )

    def _abandon_replay(self) -> bool:
        """Close a replay that the caller left half-way, and say if there was one."""
        passes = self._replay()
        if passes is None or getattr(passes, "gi_frame", None) is None:
            return False
        passes.close()
        return True
