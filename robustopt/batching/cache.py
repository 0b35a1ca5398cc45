"""Keeps the graphs of a model and of its losses, and checks at each call that they hold."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from robustopt._torch.trees import tensors, tree_map_only
from robustopt.batching.graph import Graph
from robustopt.batching.guards import Differs, Refusal, is_traced
from robustopt.batching.losses import Criterion
from robustopt.batching.survey import Survey, is_torchs
from robustopt.batching.trace import Function, Trace
from robustopt.objectives import Loss, scalar
from robustopt.site import Site
from robustopt.tasks import call

T = TypeVar("T")

_VARIANTS = 3
"""Traces kept for one shape of inputs, such as one with a mask and one without."""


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
        state: Anything else that a graph depends on, as far as it can be seen from outside.
    """

    survey: Survey = field(compare=False)
    adapted: tuple[str, ...]
    has_runs: bool
    state: Hashable

    def __hash__(self) -> int:
        return hash(self.adapted)


class TraceCache:
    """The graphs of one model and of its losses.

    Attributes:
        uses: How many batches of each kind have run on them.
        changes: How often the code has turned out to do something new.
        guarded: How often the code has been run to find that out.
        distrust: Why no graph of this model is to be used, once an audit has failed.
        unjoinable: Why the model cannot run on the union of several tasks' graphs.
        ignores_padding: Whether masked tokens leave the model's outputs as they are.
    """

    def __init__(self) -> None:
        self._known = Memo()
        self.uses: Counter[Hashable] = Counter()
        self.changes = self.guarded = 0
        self.unjoinable: str | None = None
        self.ignores_padding = False
        self.distrust: str | None = None

    def model(
        self, subject: Subject, function: Function, batch: Sequence[Any], site: Site | None
    ) -> tuple[Graph, list[Tensor]]:
        """Return a graph that holds for every task, with the tensors that it finds.

        Args:
            subject: The model.
            function: Takes it and one task's part of ``batch``.
            batch: The arguments of all tasks.
            site: Where the first of them is attacked, if it is.

        Raises:
            Refusal: If there is no such graph.
            Differs: If only some tasks take the branches of the first one.
        """
        survey, mark, one = subject.survey, site.layer if site else None, _first_task(batch)
        count, is_plain = len(tensors(*one)), isinstance(one[0], Tensor)
        variants: list[Graph] = self._known.of((subject, site, len(batch), shapes(*one)), list)
        self.guarded += not (survey.is_stock and function is call)
        for graph in variants:
            if survey.is_stock and function is call and is_plain and all(graph.found):
                found = [survey.tensors[name] for name in graph.found if name]
            elif (given := graph.trace.repeated(function, survey, one, mark)) is not None:
                found = given[count:]
            else:
                continue
            if _holds(graph, batch, found):
                return graph, found
        self.changes += bool(variants)
        trace, given = Trace.of(function, survey, one, mark)
        value = None if site is None else _site_of(trace, site, one[0])
        graph = Graph(trace, count, subject.adapted, subject.has_runs, value)
        variants[:] = graph, *variants[: _VARIANTS - 1]
        if not _holds(graph, batch, given[count:]):
            raise Refusal("branches on a value that it does not compute alike twice")
        return graph, given[count:]

    def loss(self, loss: Loss, model: Graph, y: Any) -> tuple[Criterion, list[Tensor]]:
        """Return the loss on a graph's outputs, with the tensors that it finds."""
        key = id(loss), model, shapes(y, lead=1)
        survey = Survey(loss if isinstance(loss, nn.Module) else None)
        is_stock = survey.is_stock and (survey.module is not None or is_torchs(loss))
        known: list[tuple[Trace, Criterion]] = self._known.of((*key, survey.state), list)
        self.guarded += not is_stock
        if known and is_stock and not survey.tensors:
            return known[0][1], []
        one = model.trace.example, _first_task([y])[0]
        count = len(tensors(*one))

        def function(double: Any, outputs: Any, y: Any) -> Tensor:
            return scalar((loss if double is None else double)(outputs, y))

        for trace, criterion in known:
            if (given := trace.repeated(function, survey, one, None)) is not None:
                return criterion, given[count:]
        self.changes += bool(known)
        trace, given = Trace.of(function, survey, one, None)
        if any(map(is_traced, given[count:])):
            raise Refusal("reads a tensor that the model's forward pass left behind")
        try:
            graph: Graph | None = Graph(trace, count)
        except Refusal:
            graph = None
        if trace.counters or (graph and graph.writes):
            raise Refusal("writes to its buffers")
        is_bare = all(isinstance(part, Tensor) for part in one)
        criterion = Criterion(loss, None if graph and graph.guards.nodes else graph, is_bare)
        known[:] = [(trace, criterion)]
        return criterion, given[count:]


def shapes(*trees: Any, lead: int = 0) -> Hashable:
    return tuple((t.shape[lead:], t.dtype, t.device) for t in tensors(*trees))


def _first_task(batch: Sequence[Any]) -> list[Any]:
    def first(tensor: Tensor) -> Tensor:
        return (tensor.detach() if tensor.requires_grad else tensor)[0]

    return [first(x) if isinstance(x, Tensor) else tree_map_only(Tensor, first, x) for x in batch]


def _site_of(trace: Trace, site: Site, x: Any) -> int:
    if site.layer is None:
        return trace.sources[list(map(id, tensors(x))).index(id(site.read(x)))]
    if len(trace.marks) != 1 or trace.marks[0] is None:
        raise Refusal(f"does not get one tensor from the layer {site.layer!r}")
    return trace.marks[0]


def _holds(graph: Graph, batch: Sequence[Any], found: list[Tensor]) -> bool:
    """Tell whether the tasks take the traced branches. Raise `Differs` if only some do."""
    if not graph.guards.nodes:
        return True
    arguments = tensors(*batch)
    try:
        with torch.no_grad(), torch.autocast(arguments[0].device.type, enabled=False):
            graph.guards(graph.opened(arguments, found, len(arguments[0])))
    except Differs as difference:
        if difference.agreeing is None:
            return False
        raise
    return True
