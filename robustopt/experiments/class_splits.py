"""Divides classes into disjoint training, validation and test sets."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.random import Generator

Choice = int | Sequence[Any] | None
"""The classes themselves, or how many to draw; None leaves it to the default."""


class ClassSplit(NamedTuple):
    train: list[Any]
    validation: list[Any]
    test: list[Any]


def class_splits(
    classes: Sequence[Any],
    ways: int,
    usual: int,
    train: Sequence[Any] | None,
    validation: Choice,
    test: Choice,
    most: int,
    rng: Generator,
) -> list[ClassSplit]:
    """Hold out every set of test classes in turn, or ``most`` random ones if there are more.

    Where their number is not given, ``usual`` classes go to the test, and as many to validation.
    """
    given = {"train": train, "validation": validation, "test": test}
    fixed = {role: list(found) for role, found in given.items() if isinstance(found, Sequence)}
    _check(fixed, classes)
    free = [label for label in classes if all(label not in found for found in fixed.values())]
    if "test" in fixed:
        tests = [fixed["test"]]
    else:
        tests = _subsets(free, test if isinstance(test, int) else usual, most, rng)

    splits = []
    for held_out in tests or [[]]:
        rest = [free[i] for i in rng.permutation(len(free)) if free[i] not in held_out]
        room = len(rest) - (0 if "train" in fixed else ways)
        count = validation if isinstance(validation, int) else usual if room >= usual else 0
        count = 0 if "validation" in fixed else count
        checking = fixed.get("validation", rest[:count])
        splits.append(ClassSplit(fixed.get("train", rest[count:]), checking, held_out))
    for role, found in splits[0]._asdict().items():
        if len(found) < ways and (found or role != "validation"):
            raise ValueError(
                f"{ways}-way tasks need {ways} {role} classes, but the data's {len(classes)} "
                f"classes leave {len(found)}. Lower `ways`, or hold out fewer classes."
            )
    return splits


def _check(fixed: dict[str, list[Any]], classes: Sequence[Any]) -> None:
    for role, found in fixed.items():
        if unknown := [label for label in found if label not in classes]:
            raise ValueError(
                f"{role}_classes names {unknown}, but the classes are {list(classes)}."
            )
        if len(set(found)) < len(found):
            raise ValueError(f"{role}_classes names a class twice: {found}.")
    for (role, found), (other, others) in itertools.combinations(fixed.items(), 2):
        if shared := [label for label in found if label in others]:
            raise ValueError(
                f"{role}_classes and {other}_classes overlap in {shared}. They must be disjoint."
            )


def _subsets(items: list[Any], size: int, most: int, rng: Generator) -> list[list[Any]]:
    if math.comb(len(items), size) <= most:
        return [list(subset) for subset in itertools.combinations(items, size)]
    chosen: list[list[Any]] = []
    while len(chosen) < most:
        subset = [items[i] for i in sorted(rng.choice(len(items), size, replace=False))]
        if subset not in chosen:
            chosen.append(subset)
    return chosen
