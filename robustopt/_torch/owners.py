"""Finds the modules behind an optimizer, which knows only their parameters."""

import gc
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from torch import Tensor, nn


class Surroundings(NamedTuple):
    """What belongs to the same models as an optimizer's weights.

    Attributes:
        norms: The layers whose running statistics follow from those weights.
        others: The parameters that the optimizer does not hold.
    """

    norms: list[nn.Module]
    others: list[Tensor]


def surroundings(weights: Sequence[Tensor]) -> Surroundings:
    places = {id(weight): place for place, weight in enumerate(weights)}
    norms, others = [], {}
    for layer in dict.fromkeys(layer for owner in _owners(places) for layer in owner.modules()):
        foreign = {id(p): p for p in nn.Module.parameters(layer, False) if id(p) not in places}
        others.update(foreign)
        is_tracked = getattr(layer, "track_running_stats", False)
        if is_tracked and not any(weight.requires_grad for weight in foreign.values()):
            norms.append(layer)
    return Surroundings(norms, [weight for weight in others.values() if weight.is_leaf])


def _owners(places: dict[int, int]) -> list[nn.Module]:
    """Return the modules that hold any of the weights, in an order that every process shares.

    A parameter has no link to its module, so they are picked from the objects that are alive.
    """
    alive, kinds = gc.get_objects(), _kinds(nn.Module)
    held: dict[int, set[int]] = {}

    def holdings(module: nn.Module | None) -> set[int]:
        if id(module) not in held:
            parts = getattr(module, "__dict__", {})
            own = (id(weight) for weight in parts.get("_parameters", {}).values())
            held[id(module)] = found = {places[key] for key in own if key in places}
            found.update(*map(holdings, parts.get("_modules", {}).values()))
        return held[id(module)]

    owners = filter(holdings, compress(alive, map(kinds.__contains__, map(type, alive))))
    return sorted(owners, key=lambda owner: (min(holdings(owner)), -len(holdings(owner))))


def _kinds(kind: type) -> set[type]:
    return {kind}.union(*map(_kinds, type.__subclasses__(kind)))
