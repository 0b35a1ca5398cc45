"""Gathers the gradient of each update, in one pass or in two."""

from collections.abc import Generator, Iterable, Sequence
from functools import cached_property
from typing import Annotated, Literal, TypeVar

import pydantic
import torch
from torch import Tensor
from torch.optim import Optimizer

from robustopt._torch.borrowing import borrowed, setting
from robustopt._torch.distributed import average_gradients
from robustopt._torch.owners import Surroundings, surroundings
from robustopt.algorithms.descent import FIRST_ORDER_PASS
from robustopt.sharpness.passes import (
    Group,
    TwoPasses,
    cosine,
    fresh_gradients,
    gradients_of,
    shift,
)
from robustopt.sharpness.steering import Steering

T = TypeVar("T")

_PAPERS_RADIUS, _PAPERS_PROBABILITY = 0.05, 0.01


class Choices(pydantic.BaseModel, validate_assignment=True, allow_inf_nan=False):
    """The optimizer's settings. None leaves one to the steering."""

    radius: pydantic.NonNegativeFloat | None
    probability: Annotated[float, pydantic.Field(ge=0, le=1)] | None
    direction: Literal["first-order", "meta-gradient"] | None
    adaptive: bool | Literal["norm"] | None
    average: bool
    per_group: bool
    distributed: bool


class Updates:
    """Decides which updates are sharpness-aware, and runs their passes.

    Attributes:
        steerings: One for each run, from the first observation on.
        repeating: True during a second pass.
    """

    def __init__(self, optimizer: Optimizer, choices: Choices, seed: int) -> None:
        self.optimizer, self.choices = optimizer, choices
        self.coin = torch.Generator().manual_seed(seed)
        self.steerings: list[Steering] = []
        self.repeating = False

    @property
    def weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    @cached_property
    def surroundings(self) -> Surroundings:
        return surroundings(self.weights)

    @property
    def runs(self) -> list[list[Group]]:
        """The parameter groups of each independent run."""
        groups = self.optimizer.param_groups
        return [[group] for group in groups] if self.choices.per_group else [groups]

    @property
    def steers_radius(self) -> bool:
        return bool(self.steerings) and self.choices.radius is None

    @property
    def direction(self) -> str:
        return self.choices.direction or ("meta-gradient" if self.steers_radius else "first-order")

    @property
    def adaptive(self) -> bool | Literal["norm"]:
        if self.choices.adaptive is None:
            return "norm" if self.steers_radius else False
        return self.choices.adaptive

    @property
    def probabilities(self) -> list[float]:
        given = self.choices.probability
        if given is None and self.steerings:
            return [steering.probability for steering in self.steerings]
        return [_PAPERS_PROBABILITY if given is None else given] * len(self.runs)

    @property
    def radii(self) -> list[float]:
        given = self.choices.radius
        if not self.steers_radius:
            return [_PAPERS_RADIUS if given is None else given] * len(self.runs)
        if self.direction == "first-order":
            return [steering.usual_radius for steering in self.steerings]
        pairs = zip(self.steerings, self.probabilities, strict=True)
        return [steering.radius if probability else 0.0 for steering, probability in pairs]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the coin and the steering, in shapes that never change during a run."""
        steerings = self.steerings or [Steering() for _ in self.runs]
        rows = [[bool(self.steerings), *steering.state()] for steering in steerings]
        steering = torch.tensor(rows, dtype=torch.float64, device="cpu")
        return {"coin": self.coin.get_state(), "steering": steering}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if "coin" in state:
            self.coin.set_state(state["coin"].cpu())
        rows = state["steering"].tolist() if "steering" in state else []
        self.steerings = [Steering.from_state(row) for is_on, *row in rows if is_on]

    def toss(self) -> list[int]:
        """Return the runs whose next update is sharpness-aware.

        All share one number, drawn for every update, so none depends on how the others fare.
        """
        if self.choices.probability == 0:
            return []
        number = torch.rand((), generator=self.coin, device="cpu").item()
        return [run for run, chance in enumerate(self.probabilities) if number < chance]

    def passes(self, tasks: Iterable[T], sharp: Sequence[int]) -> Generator[T, None, None]:
        """Yield the tasks, and again at shifted weights if any run's update is sharpness-aware."""
        if sharp:
            yield from self._twice(TwoPasses(tasks), sharp)
        else:
            yield from tasks
        self._share()  # This includes any gradients from before the passes.

    def _twice(self, passes: TwoPasses[T], sharp: Sequence[int]) -> Generator[T, None, None]:
        weights, runs, radii = self.weights, self.runs, self.radii
        first_order = setting(FIRST_ORDER_PASS, self.direction == "first-order")
        with fresh_gradients([*weights, *self.surroundings.others]), first_order:
            yield from passes.first()
            self._share()
            first = gradients_of(weights)
        if not first:
            return
        with borrowed(list(first)), fresh_gradients(weights):
            for run in sharp:
                shift(runs[run], first, radii[run], self.adaptive)
            try:
                self.repeating = True
                yield from passes.second()
            finally:
                self.repeating = False
            self._share()
            second = gradients_of(weights)
        if not second:
            raise RuntimeError(
                "A sharpness-aware update runs the tasks twice, but the second pass gave no "
                "gradient. Draw the tasks before the loop or the closure, and keep them in a list."
            )
        if self.steers_radius and self.direction == "meta-gradient":
            for run in sharp:
                self.steerings[run].adjust(cosine(runs[run], first, second))
        for weight, gradient in second.items():
            weight.grad = gradient if weight.grad is None else weight.grad + gradient

    def _share(self) -> None:
        if self.choices.distributed:
            average_gradients(self.weights)
