"""Divides classes into disjoint training, validation and test sets."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from numpy.random import Generator

Choice = int | Sequence[int] | None
"""The classes themselves, or how many to draw; None leaves it to the default."""


class ClassSplit(NamedTuple):
    train: list[int]
    validation: list[int]
    test: list[int]


def class_splits(
    classes: Sequence[int],
    ways: int,
    train: Sequence[int] | None,
    validation: Choice,
    test: Choice,
    most: int,
    rng: Generator,
) -> list[ClassSplit]:
    """Hold out every set of test classes in turn, or ``most`` random ones if there are more."""
    given = {"train": train, "validation": validation, "test": test}
    fixed = {role: list(found) for role, found in given.items() if isinstance(found, Sequence)}
    _check(fixed, classes)
    free = [label for label in classes if all(label not in found for found in fixed.values())]
    if "test" in fixed:
        tests = [fixed["test"]]
    else:
        tests = _subsets(free, test if isinstance(test, int) else ways, most, rng)

    splits = []
    for held_out in tests or [[]]:
        rest = [int(label) for label in rng.permutation([c for c in free if c not in held_out])]
        room = len(rest) - (0 if "train" in fixed else ways)
        count = validation if isinstance(validation, int) else ways if room >= ways else 0
        count = 0 if "validation" in fixed else count
        checking = fixed.get("validation", sorted(rest[:count]))
        splits.append(ClassSplit(fixed.get("train", sorted(rest[count:])), checking, held_out))
    for role, found in splits[0]._asdict().items():
        if len(found) < ways and (found or role != "validation"):
            raise ValueError(
                f"{ways}-way tasks need {ways} {role} classes, but the graph's {len(classes)} "
                f"classes leave {len(found)}. Lower `ways`, or hold out fewer classes."
            )
    return splits


def _check(fixed: dict[str, list[int]], classes: Sequence[int]) -> None:
    for role, found in fixed.items():
        if unknown := sorted(set(found) - set(classes)):
            raise ValueError(
                f"{role}_classes names {unknown}, but the classes are {list(classes)}."
            )
        if len(set(found)) < len(found):
            raise ValueError(f"{role}_classes names a class twice: {found}.")
    for (role, found), (other, others) in itertools.combinations(fixed.items(), 2):
        if shared := sorted(set(found) & set(others)):
            raise ValueError(
                f"{role}_classes and {other}_classes overlap in {shared}. They must be disjoint."
            )


def _subsets(items: list[int], size: int, most: int, rng: Generator) -> list[list[int]]:
    if math.comb(len(items), size) <= most:
        return [list(subset) for subset in itertools.combinations(items, size)]
    chosen: list[list[int]] = []
    while len(chosen) < most:
        subset = sorted(rng.choice(items, size, replace=False).tolist())
        if subset not in chosen:
            chosen.append(subset)
    return chosen
