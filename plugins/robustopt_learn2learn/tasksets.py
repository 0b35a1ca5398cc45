"""learn2learn's ``Taskset`` as a source of tasks."""

import random
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from numpy.random import Generator
from pydantic import PositiveInt

import robustopt as ro

_POOLS: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
"""The seed of each taskset that has a fixed number of tasks."""


def draw(taskset: Any, count: int, shots: int) -> ro.Tasks:
    """Sample a batch. The first ``shots`` samples of each label are a task's support set."""
    tasks = []
    for _ in range(count):
        x, y = _sample(taskset)
        support = (y[:, None] == y).tril(-1).sum(1) < shots
        if support.all():
            raise ValueError(
                f"The taskset gives no class more than {shots} sample(s), which leaves no query. "
                "Raise k in its KShots."
            )
        tasks.append((x[support], y[support], x[~support], y[~support]))
    if len({(len(task[1]), len(task[3])) for task in tasks}) > 1:
        return ro.Tasks.pad(tasks)
    return ro.Tasks(*map(torch.stack, zip(*tasks, strict=True)))


def _sample(taskset: Any) -> Any:
    """Sample so that the result follows from the random state, and not from what is cached."""
    if getattr(taskset, "num_tasks", -1) < 0:
        return taskset.sample()
    # The pool follows the random state at its first use, which is read without being changed.
    pool = _POOLS.setdefault(taskset, hash(random.getstate()[1]) % 2**31)
    index = random.randrange(taskset.num_tasks)
    if index not in taskset.sampled_descriptions:
        with ro.seeded(pool + index):
            taskset.sampled_descriptions[index] = taskset.sample_task_description()
    return taskset[index]


class Tasksets(ro.Settings):
    """A sampler for data with ``train``, ``validation`` and ``test`` tasksets.

    That is what ``learn2learn.vision.benchmarks.get_tasksets`` returns. The tasks hold the model's
    inputs, so the backbone's ``prepare`` returns None.

    Attributes:
        shots: Support samples for each class. The others are queries.
    """

    shots: PositiveInt = 1

    def splits(self, data: Any, rng: Generator) -> list[ro.Split]:
        train, validation, test = (
            None if taskset is None else partial(self._draw, taskset)
            for taskset in (data.train, data.validation, data.test)
        )
        if train is None or test is None:
            raise ValueError("The data needs a train and a test taskset.")
        # The head must have room for the most ways, which are often those of the test.
        ways = max(int(s(1, rng).support_y.max()) + 1 for s in (train, validation, test) if s)
        return [ro.Split(train=train, validation=validation, test=test, outputs=ways)]

    def _draw(self, taskset: Any, count: int, rng: Generator) -> ro.Tasks:
        # A Taskset draws from Python's global generator.
        with ro.seeded(int(rng.integers(2**31))):
            return draw(taskset, count, self.shots)
