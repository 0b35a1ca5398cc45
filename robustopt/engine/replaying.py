"""Runs the user's own code over the same tasks twice, and checks that it did the same."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Generic, TypeVar

import torch
from torch import Tensor

from robustopt._torch.borrowing import RandomState, scratch_buffers
from robustopt._torch.witness import Witness, tallies

T = TypeVar("T")

_OTHER_TASKS = (
    "A sharpness-aware update runs the tasks twice, but the second pass got other data. Draw the "
    "tasks before the loop or the closure, and hand them to replay()."
)


class TwoPasses(Generic[T]):
    """Yields tasks, and then the same ones with the same random numbers and scratch buffers.

    Args:
        tasks: What to yield.
        checking: Whether to compare the data that the two passes read.
        caller: The frame of the user's loop, if its running sums are to be checked too.
    """

    def __init__(self, tasks: Iterable[T], checking: bool, caller: FrameType | None) -> None:
        self._tasks, self._checking = tasks, checking
        self._caller = caller if checking else None
        self._seen: list[tuple[T, RandomState]] = []
        self._witnesses = Witness(), Witness()
        self._tallies: list[dict[str, float]] = []

    def first(self) -> Iterator[T]:
        self._note_tallies()
        for task in self._tasks:
            self._seen.append((task, RandomState()))
            with self._watched(0):
                yield task
        self._note_tallies()

    def second(self) -> Iterator[T]:
        with RandomState(), scratch_buffers():
            for task, random_state in self._seen:
                random_state.restore()
                with self._watched(1):
                    yield task
        self._note_tallies()
        if self._witnesses[0].seen != self._witnesses[1].seen:
            raise RuntimeError(_OTHER_TASKS)

    def check_gradients(self, *passes: Sequence[Tensor | None]) -> None:
        """Compare two passes at the same weights, where no module showed their data."""
        for first, second in () if self._witnesses[0].seen else zip(*passes, strict=True):
            if first is not None and second is not None and not first.is_meta:
                first, second = first.to_dense(), second.to_dense()
                if torch.dist(first, second) > 0.05 * first.norm() + 1e-6:
                    raise RuntimeError(_OTHER_TASKS)

    def check_tallies(self) -> None:
        """Refuse a sum that began at zero and grew as much again in the second pass."""
        for name, start in self._tallies[0].items() if self._tallies else ():
            once, twice = (later.get(name, 0) for later in self._tallies[1:])
            if start == 0 and once and twice / once > 1.5:
                raise RuntimeError(
                    f"A sharpness-aware update runs the loop twice, so `{name}` would count those "
                    "tasks twice. Add to it only `if not optimizer.repeating`."
                )

    def _watched(self, index: int) -> AbstractContextManager[None]:
        self._witnesses[index].is_waiting = True
        return self._witnesses[index].watching() if self._checking else nullcontext()

    def _note_tallies(self) -> None:
        if self._caller is not None:
            self._tallies.append(tallies(self._caller))
