"""Sharpness-aware meta-updates around any torch optimizer."""

import inspect
import math
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from robustopt._torch import optimizers
from robustopt._torch.distributed import average_numbers
from robustopt.extension.settings import Defaulted
from robustopt.sharpness import accelerate
from robustopt.sharpness.average import Average
from robustopt.sharpness.steering import Steering
from robustopt.sharpness.updates import Choices, Updates

T = TypeVar("T")
Losses = float | Tensor | Sequence[float]


def _choice(name: str, read: Callable[[Updates], Any] | None = None) -> Any:
    """Return the property of a setting, which checks what it is given."""
    return property(
        lambda self: read(self._updates) if read else getattr(self._updates.choices, name),
        lambda self, value: setattr(self._updates.choices, name, value),
    )


@dataclass
class _Progress:
    """What has happened since the last step. Lightning's proxies share it with the optimizer.

    Attributes:
        replay: A weak reference to the latest replay, so that ``break`` ends it.
        after_replay: The stamps of the gradients at its end, if it has ended.
        was_idle: Whether it left the gradients as they were.
        losses: What `track` was given.
        spent: The gradients that the last step applied, by their stamps.
    """

    replay: Callable[[], Any] = lambda: None
    after_replay: set[Any] | None = None
    was_idle: bool = False
    losses: list[Any] = field(default_factory=list)
    spent: dict[Any, Tensor] = field(default_factory=dict)


class SharpnessMetaOptimizer(Defaulted, Optimizer):
    """Take the meta-gradient at the worst weights nearby, as far as the model overfits.

    A sharpness-aware update runs its tasks twice: once to find the uphill direction ``g``, and once
    at ``theta + rho T^2 g / |T g|`` (Eqs. 2 and 5). The wrapped optimizer applies that second
    gradient to the unshifted weights. Parameter groups and state are the wrapped optimizer's own.

    Tell `observe` the training and validation loss now and then, and the optimizer sets the radius
    and the probability itself. Until then they are the paper's, 0.05 and 0.01. It also keeps a
    running average of the weights, which is usually better than the last ones; see `averaged`.

    The contract is that the closure, or the body of the `replay` loop, can run twice. Draw the
    tasks before it and call ``backward()`` inside it. The second pass repeats the first one's
    random numbers and leaves buffers alone, but any other effect of your code happens twice.

    Args:
        optimizer: The optimizer that takes the steps.
        radius: Fixes the size of the neighbourhood, rho. A group's own ``"radius"`` overrides it.
        probability: Fixes the chance that an update is sharpness-aware, eta.
        direction: ``"meta-gradient"`` is standard SAM, and the default for a steered radius.
            ``"first-order"``, the default otherwise, is Eq. 5: the query gradients at the adapted
            weights. Only an `AdversarialAdapter` can give those.
        adaptive: ``T`` is 1 with False, the size of each single weight with True (ASAM), and that
            of each parameter with ``"norm"``. The default is ``"norm"`` for a steered radius, which
            is thus a share of the norm, and False otherwise.
        average: Keep the running average, which takes one more copy of the trained weights.
        per_group: Treat each parameter group as an independent run, as `Runs` need.
        distributed: Average gradients over the processes of ``torch.distributed``.
        seed: Seeds the coin that decides each update. Processes that train together need the same.

    Attributes:
        repeating: True during the second pass, when a loop should not count its metrics again.

    Examples:
        >>> model = torch.nn.Linear(8, 1)
        >>> opt = ro.SharpnessMetaOptimizer(torch.optim.Adam(model.parameters()))
        >>> for x in opt.replay([torch.randn(4, 8)]):
        ...     model(x).square().mean().backward()
        >>> loss = opt.step()
        >>> opt.observe(0.5, 0.5)  # No overfitting, so no second passes.
        >>> opt.probability
        0.0
    """

    radius = _choice("radius", lambda updates: fmean(updates.radii))
    probability = _choice("probability", lambda updates: fmean(updates.probabilities))
    direction = _choice("direction", lambda updates: updates.direction)
    adaptive = _choice("adaptive", lambda updates: updates.adaptive)
    average = _choice("average")
    per_group = _choice("per_group")
    distributed = _choice("distributed")

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        radius: float | None = None,
        probability: float | None = None,
        direction: Literal["first-order", "meta-gradient"] | None = None,
        adaptive: bool | Literal["norm"] | None = None,
        average: bool = True,
        per_group: bool = False,
        distributed: bool = False,
        seed: int = 0,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ValueError(f"Wrap a torch optimizer, not a {type(optimizer).__name__}.")
        given = locals()
        self._start(optimizer, Choices(**{key: given[key] for key in Choices.model_fields}), seed)
        if average:
            _ = self._updates.surroundings  # Find the model now, before clones of it exist.

    @property
    def settings(self) -> dict[str, Any]:
        """The settings as they were given, with None for those that are steered."""
        return dict(self._updates.choices)

    @property
    def repeating(self) -> bool:
        return self._updates.repeating

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        updates = self._updates
        updates.optimizer.add_param_group(param_group)
        vars(updates).pop("surroundings", None)
        if updates.steerings and self.per_group:
            updates.steerings.append(Steering())

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def observe(self, training_loss: Losses, validation_loss: Losses) -> None:
        """Steer by the gap between two losses. Every ten updates or so is often enough.

        The two must measure the same thing, on tasks from the training classes and from held-out
        ones. With ``per_group``, each may have a value for every run. Under ``torch.distributed``
        every process must call this, and their losses are averaged.
        """
        updates, runs = self._updates, len(self._updates.runs)
        pair = [
            torch.as_tensor(loss).detach().cpu().double().flatten()
            for loss in (training_loss, validation_loss)
        ]
        if any(len(losses) not in (1, runs) for losses in pair):
            raise ValueError(
                f"observe() takes the mean loss of each of the {runs} run(s), not "
                f"{len(pair[0])} and {len(pair[1])} values."
            )
        losses = torch.stack([each.expand(runs) for each in pair], 1)
        losses = average_numbers(losses, updates.weights[0].device)
        updates.steerings = updates.steerings or [Steering() for _ in range(runs)]
        for steering, observed in zip(updates.steerings, losses.tolist(), strict=True):
            steering.observe(*observed)

    def averaged(self) -> AbstractContextManager[None]:
        """Return a context in which the weights are their running average.

        So are the running statistics of batch normalisation. Validate, test or save the model
        inside it; training goes on from the live weights after it. With ``average=False`` the
        weights stay as they are.
        """
        return self._average.used()

    def replay(self, tasks: Iterable[T]) -> Iterator[T]:
        """Yield the tasks of one update: once, or twice if it is sharpness-aware.

        Call ``backward()`` inside the loop and `step` after it. Gradients add to ``.grad`` as
        usual, and the weights are back in place however the loop ends.
        """
        self._abandon_replay()
        passes = self._replayed(tasks, self._updates.toss())
        self._progress.replay = weakref.ref(passes)
        return passes

    def track(self, loss: float | Tensor) -> None:
        """Note a task's loss in a `replay` loop. `step` returns the mean over the first pass."""
        if not self.repeating:
            self._progress.losses.append(loss.detach() if isinstance(loss, Tensor) else loss)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, after a `replay` or from a closure.

        An update whose gradient is not finite is skipped with a warning.

        Args:
            closure: Calls ``backward()`` and returns the loss. Gradients that the last step left
                untouched are cleared first; others are added to.

        Returns:
            What the closure returned at the unshifted weights, or else the mean tracked loss.
        """
        progress, updates = self._progress, self._updates
        if self._abandon_replay():
            raise RuntimeError("step() came before the end of replay(). Call it after the loop.")
        if self._average.is_in_use:
            raise RuntimeError("step() inside averaged() would be lost. Call it after the block.")
        is_late = progress.was_idle and progress.after_replay != self._stamps().keys()
        if is_late and updates.choices.probability != 0:
            raise RuntimeError("Call backward() inside the replay() loop, not after it.")
        result, is_finite = self._step(closure)
        if is_finite:
            self._average.update()
        torch.clear_autocast_cache()
        if result is None and progress.losses:
            result = sum(progress.losses) / len(progress.losses)
        vars(progress).update(vars(_Progress(spent=self._stamps())))
        return result

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state, with this one's in the first parameter group."""

        def make() -> dict[str, Any]:
            state = self.optimizer.state_dict()
            state["param_groups"][0].update(self._own_state())
            return state

        return optimizers.saving(self, make)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class, or one that the wrapped optimizer saved alone."""

        def load(state: dict[str, Any]) -> None:
            first, *others = map(dict, state["param_groups"])
            own = {key: first.pop(key) for key in ("coin", "steering", "averaging") if key in first}
            if "coin" in state:  # Checkpoints of format 1 have it here.
                own["coin"] = state.pop("coin")
            self.optimizer.load_state_dict(state | {"param_groups": [first, *others]})
            self._load_own_state(own)

        optimizers.loading(self, state_dict, load)

    def __getstate__(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "given": self.given}
        return {**parts, **self.settings, **self._own_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(state["optimizer"], Choices(**{"average": False, **state}), 0)
        self.given = state.get("given", self.given)
        self._load_own_state(state)

    def _start(self, optimizer: Optimizer, choices: Choices, seed: int) -> None:
        self.optimizer = optimizer
        self._updates = Updates(optimizer, choices, seed)
        self._average, self._progress = Average(self._updates), _Progress()
        self._takes_closure = "closure" in inspect.signature(optimizer.step).parameters
        # This sets up torch's hooks as __init__ would, without making new parameter groups.
        super().__setstate__({"defaults": optimizer.defaults})
        accelerate.forward_names()

    def _replayed(self, tasks: Iterable[T], sharp: list[int]) -> Generator[T, None, None]:
        before = self._stamps()
        yield from self._updates.passes(tasks, sharp)
        self._progress.after_replay = set(self._stamps())
        self._progress.was_idle = before.keys() == self._progress.after_replay

    def _step(self, closure: Callable[[], Any] | None) -> tuple[Any, bool]:
        """Return the closure's result, and whether the update was made."""
        updates, was_replayed = self._updates, self._progress.after_replay is not None
        if closure is None:
            if is_finite := self._is_finite():
                self._mention_single_pass(not was_replayed)
                self.optimizer.step()
            return None, is_finite
        weights = updates.weights
        for weight in weights:
            if weight.grad is not None and optimizers.stamp(weight.grad) in self._progress.spent:
                weight.grad = None
        earlier = [None if weight.grad is None else weight.grad.clone() for weight in weights]
        before, sharp = self._stamps(), [] if was_replayed else updates.toss()

        def evaluate() -> Any:
            with torch.enable_grad(), closing(updates.passes([closure], sharp)) as passes:
                return [run() for run in passes][0]  # noqa: RUF015

        def again() -> Any:
            """Give the result at hand first; a line search then asks for more."""
            if waiting:
                return waiting.pop()
            for weight, gradient in zip(weights, earlier, strict=True):
                weight.grad = None if gradient is None else gradient.clone()
            torch.clear_autocast_cache()
            return evaluate()

        waiting = [result := evaluate()]
        if is_finite := self._is_finite():
            self._mention_single_pass(not was_replayed and before.keys() == self._stamps().keys())
            self.optimizer.step(again) if self._takes_closure else self.optimizer.step()
        return result, is_finite

    def _own_state(self) -> dict[str, Any]:
        return {**self._updates.state_dict(), "averaging": self._average.state_dict()}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        self._updates.load_state_dict(state)
        self._average.load_state_dict(state.get("averaging", {}))

    def _stamps(self) -> dict[Any, Tensor]:
        """Return the gradients by their stamps. Holding them keeps the stamps from being reused."""
        gradients = (weight.grad for weight in self._updates.weights)
        return {optimizers.stamp(each): each for each in gradients if each is not None}

    def _largest_gradient(self) -> float:
        found = (weight.grad for weight in self._updates.weights)
        found = (each for each in found if each is not None and each.numel() and not each.is_meta)
        return optimizers.total_norm(
            [each.to_dense() if each.is_sparse else each for each in found]
        )

    def _is_finite(self) -> bool:
        """Drop the gradients if any of them is not finite."""
        if math.isfinite(self._largest_gradient()):
            return True
        message = "The gradient is not finite, so this update is skipped."
        warnings.warn(f"{message} If that recurs, lower the rates.", RuntimeWarning, stacklevel=5)
        self.zero_grad()
        return False

    def _mention_single_pass(self, is_single: bool) -> None:
        # Checkpointing tools take a step on gradients of zero, to make the optimizer's state.
        if is_single and self._updates.choices.probability != 0 and self._largest_gradient():
            warnings.warn(
                "These updates cannot be sharpness-aware, since backward() was called neither in a "
                "loop over optimizer.replay(tasks) nor in the closure given to step(). Lightning "
                "passes no closure under float16, but does under bfloat16. To keep ordinary "
                "updates, pass probability=0.",
                stacklevel=5,
            )

    def _abandon_replay(self) -> bool:
        """Close a replay that the caller left half-way, and say if there was one."""
        passes = self._progress.replay()
        if passes is None or inspect.getgeneratorstate(passes) == inspect.GEN_CLOSED:
            return False
        passes.close()
        return True
