"""Sharpness-aware meta-updates around any torch optimizer."""

import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import torch
from torch import Tensor
from torch.optim import Optimizer

from robustopt._torch.borrowing import RandomState, scratch_buffers, setting
from robustopt._torch.distributed import average_gradients
from robustopt.adversaries import uphill
from robustopt.algorithms.descent import FIRST_ORDER_PASS

T = TypeVar("T")


class SharpnessMetaOptimizer(Optimizer):
    """Now and then, take the meta-gradient at the worst point near the prior (Eqs. 2 and 5).

    A coin decides each update. On heads the tasks are run twice: once to find the uphill direction
    ``g``, and once at ``theta + radius * g / |g|``. The wrapped optimizer applies that second
    gradient to the unshifted weights. The second pass repeats the first one's random draws and
    leaves buffers alone. Parameter groups and state are the wrapped optimizer's own.

    Args:
        optimizer: The optimizer that takes the steps.
        radius: Size of the neighbourhood, rho. A group's own ``"radius"`` overrides it.
        probability: Chance that an update is sharpness-aware, eta.
        direction: ``"first-order"`` is Eq. 5, the query gradients at the adapted weights.
            ``"meta-gradient"`` is standard SAM, and what learners outside an
            `AdversarialAdapter` always get.
        adaptive: Measure the neighbourhood relative to each weight's size (ASAM).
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
        adaptive: bool = False,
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
        self._replayed = self._overflowed = False
        self._replay: Callable[[], Generator[Any, None, None] | None] = lambda: None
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
        passes = self._passes(tasks, self._flip())
        self._replay = weakref.ref(passes)
        return passes

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, after a `replay` or from a closure.

        Args:
            closure: Calls ``backward()`` and returns the loss. Gradients are cleared before it
                runs. It may run twice, so draw the tasks outside it.

        Returns:
            The closure's loss at the unshifted weights.
        """
        if self._abandon_replay():
            raise RuntimeError("step() came before the end of replay(). Call it after the loop.")
        if closure is None:
            if self.probability and not self._replayed:
                raise RuntimeError(
                    "A sharpness-aware update must run the tasks twice. Loop over "
                    "optimizer.replay(tasks) before step(), or pass step() a closure."
                )
            self._finish()
            return self.optimizer.step()
        sharp = self._flip()

        def evaluate() -> Any:
            self.zero_grad()
            passes = self._passes([closure], sharp)
            try:
                losses = [run() for run in passes]
            finally:
                passes.close()
            self._finish()
            return losses[0]

        return self.optimizer.step(evaluate)

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state, with the coin's."""
        return {**self.optimizer.state_dict(), "coin": self._coin.get_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class, or one that the wrapped optimizer saved alone."""
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != "coin"})
        if "coin" in state_dict:
            self._coin.set_state(state_dict["coin"].cpu())

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "step"}
        return {**state, "coin": self._coin.get_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SharpnessMetaOptimizer.__init__(self, state["optimizer"])
        self._coin.set_state(state.pop("coin"))
        vars(self).update(state)

    def _flip(self) -> bool:
        return bool(self.probability and torch.rand((), generator=self._coin) < self.probability)

    def _passes(self, tasks: Iterable[T], sharp: bool) -> Generator[T, None, None]:
        self._replayed = True
        if not sharp:
            yield from tasks
            self._reduce()
            return
        seen: list[tuple[T, RandomState]] = []
        with self._own_gradients():
            with setting(FIRST_ORDER_PASS, self.direction == "first-order"):
                for task in tasks:
                    seen.append((task, RandomState()))
                    yield task
            self._reduce()
            with self._uphill(), scratch_buffers():
                for task, random_state in seen:
                    random_state.restore()
                    yield task
            self._reduce()
            slopes = [weight.grad for weight in self._weights() if weight.grad is not None]
            self._overflowed |= not all(slope.to_dense().isfinite().all() for slope in slopes)

    @contextmanager
    def _own_gradients(self) -> Iterator[None]:
        """Set earlier gradients aside, and add them back at the end."""
        earlier = [(weight, weight.grad) for weight in self._weights() if weight.grad is not None]
        self.zero_grad()
        try:
            yield
        finally:
            for weight, slope in earlier:
                weight.grad = slope if weight.grad is None else slope + weight.grad

    @contextmanager
    def _uphill(self) -> Iterator[None]:
        """Shift the weights along ``.grad`` and clear it; at the end, restore them from copies."""
        originals = [(w, w.detach().clone()) for w in self._weights() if w.grad is not None]
        random_state = RandomState()
        try:
            self.repeating = True
            groups = self.param_groups
            for together in [[group] for group in groups] if self.per_group else [groups]:
                self._shift(together)
            self.zero_grad()
            yield
        finally:
            self.repeating = False
            random_state.restore()
            with torch.no_grad():
                for weight, original in originals:
                    weight.copy_(original)

    @torch.no_grad()
    def _shift(self, groups: list[dict[str, Any]]) -> None:
        """Add ``radius * T^2 g / |T g|``, where ``T`` is 1, or ``|theta|`` if adaptive."""
        moved = [
            (weight, weight.abs() if self.adaptive else 1, group.get("radius", self.radius))
            for group in groups
            for weight in group["params"]
            if weight.grad is not None
        ]
        slopes = [size * weight.grad.to_dense() for weight, size, _ in moved]
        for (weight, size, radius), way in zip(moved, slopes and uphill(slopes), strict=True):
            weight.add_(size * way, alpha=radius)

    def _weights(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def _reduce(self) -> None:
        if self.distributed:
            average_gradients(self._weights())

    def _finish(self) -> None:
        if self._overflowed:
            warnings.warn(
                "The gradient at the shifted weights is not finite, so this update is skipped. "
                "If that recurs, lower the radius.",
                RuntimeWarning,
                stacklevel=2,
            )
            self.zero_grad()
        self._replayed = self._overflowed = False

    def _abandon_replay(self) -> bool:
        """Close a replay that the caller left half-way, and say if there was one."""
        passes = self._replay()
        if passes is None or getattr(passes, "gi_frame", None) is None:
            return False
        passes.close()
        return True
