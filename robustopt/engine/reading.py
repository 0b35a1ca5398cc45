"""Keeps the circuits of a model and of its losses, and checks at each call that they hold."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from robustopt._torch.inspection import Survey
from robustopt._torch.recording import Function, Recording
from robustopt._torch.trees import tensors, tree_map_only
from robustopt._torch.watching import Refusal
from robustopt.learners.circuit import Circuit
from robustopt.learners.losses import Criterion
from robustopt.learners.lowering import Differs
from robustopt.objectives import Loss, scalar
from robustopt.rule import Site
from robustopt.tasks import call

T = TypeVar("T")

_VARIANTS = 3
"""Recordings kept for one shape of inputs, such as one with a mask and one without."""


class Memo(dict[Hashable, Any]):
    """Remembers the values that were used last."""

    def of(self, key: Hashable, make: Callable[[], T]) -> T:
        self[key] = value = self.pop(key) if key in self else make()
        if len(self) > 128:
            del self[next(iter(self))]
        return value


@dataclass(frozen=True)
class Subject:
    """A model as it is at one call.

    Attributes:
        survey: The model.
        adapted: The names of the parameters that adapt.
        has_runs: Whether other runs stand beside it.
        state: Anything else that a circuit depends on, as far as it can be seen from outside.
    """

    survey: Survey = field(compare=False)
    adapted: tuple[str, ...]
    has_runs: bool
    state: Hashable

    def __hash__(self) -> int:
        return hash(self.adapted)


class Reader:
    def __init__(self) -> None:
        self._known = Memo()

    def model(
        self, subject: Subject, function: Function, batch: Sequence[Any], site: Site | None
    ) -> tuple[Circuit, list[Tensor]]:
        """Return a circuit that holds for every task, with the tensors that it finds.

        Args:
            subject: The model.
            function: Takes it and one task's part of ``batch``.
            batch: The arguments of all tasks.
            site: Where the first of them is attacked, if it is.

        Raises:
            Refusal: If there is no such circuit.
            Differs: If only some tasks take the branches of the first one.
        """
        survey, mark, one = subject.survey, site.layer if site else None, _first_task(batch)
        count, is_plain = len(tensors(*one)), isinstance(one[0], Tensor)
        variants: list[Circuit] = self._known.of((subject, site, len(batch), shapes(*one)), list)
        for circuit in variants:
            if survey.is_stock and function is call and is_plain and all(circuit.found):
                found = [survey.tensors[name] for name in circuit.found if name]
            elif (given := circuit.recording.repeated(function, survey, one, mark)) is not None:
                found = given[count:]
            else:
                continue
            if _holds(circuit, batch, found):
                return circuit, found
        recording, given = Recording.of(function, survey, one, mark)
        value = None if site is None else _site_of(recording, site, one[0])
        circuit = Circuit(recording, count, subject.adapted, subject.has_runs, value)
        variants[:] = circuit, *variants[: _VARIANTS - 1]
        if not _holds(circuit, batch, given[count:]):
            raise Refusal("branches on a value that it does not compute alike twice")
        return circuit, given[count:]

    def loss(self, loss: Loss, model: Circuit, y: Any) -> tuple[Criterion, list[Tensor]]:
        """Return the loss on a circuit's outputs, with the tensors that it finds."""
        key = id(loss), model, shapes(y, lead=1)
        survey = Survey(loss if isinstance(loss, nn.Module) else None)
        is_stock = getattr(loss, "__module__", "").startswith("torch.nn.") and survey.is_stock
        known: list[tuple[Recording, Criterion]] = self._known.of((*key, survey.state), list)
        if known and is_stock and not survey.tensors:
            return known[0][1], []
        one = model.recording.example, _first_task([y])[0]
        count = len(tensors(*one))

        def function(double: Any, outputs: Any, y: Any) -> Tensor:
            return scalar((loss if double is None else double)(outputs, y))

        for recording, criterion in known:
            if (given := recording.repeated(function, survey, one, None)) is not None:
                return criterion, given[count:]
        recording, given = Recording.of(function, survey, one, None)
        try:
            circuit: Circuit | None = Circuit(recording, count)
        except Refusal:
            circuit = None
        if recording.counters or (circuit and circuit.writes):
            raise Refusal("writes to its buffers")
        is_bare = all(isinstance(part, Tensor) for part in one)
        criterion = Criterion(loss, None if circuit and circuit.guards.nodes else circuit, is_bare)
        known[:] = [(recording, criterion)]
        return criterion, given[count:]


def shapes(*trees: Any, lead: int = 0) -> Hashable:
    return tuple((t.shape[lead:], t.dtype, t.device) for t in tensors(*trees))


def _first_task(batch: Sequence[Any]) -> list[Any]:
    def first(tensor: Tensor) -> Tensor:
        return (tensor.detach() if tensor.requires_grad else tensor)[0]

    return [first(x) if isinstance(x, Tensor) else tree_map_only(Tensor, first, x) for x in batch]


def _site_of(recording: Recording, site: Site, x: Any) -> int:
    if site.layer is None:
        return recording.sources[list(map(id, tensors(x))).index(id(site.read(x)))]
    if len(recording.marks) != 1 or recording.marks[0] is None:
        raise Refusal(f"does not get one tensor from the layer {site.layer!r}")
    return recording.marks[0]


def _holds(circuit: Circuit, batch: Sequence[Any], found: list[Tensor]) -> bool:
    """Tell whether the tasks take the recorded branches. Raise `Differs` if only some do."""
    if not circuit.guards.nodes:
        return True
    arguments = tensors(*batch)
    try:
        with torch.no_grad(), torch.autocast(arguments[0].device.type, enabled=False):
            circuit.guards(circuit.opened(arguments, found, len(arguments[0])))
    except Differs as difference:
        if difference.agreeing is None:
            return False
        raise
    return True
