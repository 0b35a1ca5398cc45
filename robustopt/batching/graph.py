"""A traced computation for a batch of tasks, in stages that are each run no more than needed.

Whatever depends neither on an adapted weight nor on chance is *fixed*: it is computed once for all
steps. An attack repeats only what comes after its site.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.trees import tree_flatten, tree_unflatten
from robustopt.batching.factors import LINEAR, TRANSPOSED, Product
from robustopt.batching.guards import Refusal
from robustopt.batching.lowering import lower
from robustopt.batching.nodes import Node, Ref
from robustopt.batching.trace import Trace

Values = list[Any]
"""What each number stands for in one pass."""


class Stage:
    """Nodes to run in order, each with the values that nothing needs after it."""

    def __init__(self, nodes: Sequence[Node], kept: Collection[int]) -> None:
        last = {value: node for node in nodes for value in (*node.inputs, *node.outputs)}
        spent = defaultdict(list)
        for value, node in last.items():
            if value not in kept:
                spent[node].append(value)
        self.nodes = nodes
        self._steps = [
            (node.run, _reader(node.inputs), node.outputs, spent[node]) for node in nodes
        ]

    def __call__(self, values: Values, keep_all: bool = False) -> Values:
        """Fill in the nodes' outputs, and return the list."""
        for run, read, outputs, spent in self._steps:
            result = run(*read(values))
            if len(outputs) == 1:
                values[outputs[0]] = result
            else:
                for number, part in zip(outputs, result, strict=True):
                    values[number] = part
            if not keep_all:
                for number in spent:
                    values[number] = None
        return values


class Graph:
    """A trace, ready to run on a batch.

    Args:
        trace: What one task does.
        arguments: How many of its given tensors are arguments, which differ between tasks.
        adapted: The names of the parameters that adapt.
        runs: Whether the other named tensors differ between tasks too.
        site: The traced value that an adversary moves, if there is one.
        is_padded: Whether the arguments hold padding.

    Attributes:
        names: The name of each value that is a parameter or a buffer.
        found: The name, or None, of each given tensor after the arguments.
        is_single: Whether the result is one tensor.
        differentiates: Whether a pass takes gradients itself.
        draws: Whether a pass draws random numbers.
        writes: Whether a pass changes buffers.
        weights: The value of each adapted parameter that is used, by name.
        forms: For each of them, the forms that its readers would like.
        products: The nodes that multiply rows by one of them.
        varying: The values that are not fixed.
        moved: The site, and the values that follow from it.
    """

    def __init__(
        self,
        trace: Trace,
        arguments: int,
        adapted: Collection[str] = (),
        runs: bool = False,
        site: int | None = None,
        is_padded: bool = False,
    ) -> None:
        self._how = arguments, adapted, runs, site
        self.trace, self.arguments = trace, trace.sources[:arguments]
        named = {n: v for n, v in zip(trace.names, trace.sources, strict=True) if n}
        self.names = {value: name for name, value in named.items()}
        self.found = trace.names[arguments:]
        weights = {name: value for name, value in named.items() if name in adapted}
        batched = [*self.arguments, *(named if runs else weights).values()]
        b, same = lower(trace, batched, weights.values(), site, self.arguments * is_padded)
        self.lowered = b
        self.site = site if site is None else same[site]
        self.results = [
            Ref(b.broadcast(same[v])) if isinstance(v, Ref) else v for v in trace.results
        ]
        self.outputs = [value for value in self.results if isinstance(value, Ref)]
        self.is_single = trace.structure.is_leaf()
        guards = [node for node in b.nodes if node.kind == "guard"]
        self.guards = Stage(_needed(b.nodes, (), guards), ())
        self.nodes = nodes = _needed(b.nodes, [*self.outputs, *(s.value for s in b.statistics)])

        self.forms: dict[int, set[Any]] = defaultdict(set, {v: {None} for v in self.outputs})
        for node in nodes:
            for place, value in enumerate(node.inputs):
                self.forms[value].add(node.forms[place] if place < len(node.forms) else None)
        self.weights = {name: value for name, value in weights.items() if value in self.forms}
        drawn = [value for node in b.nodes if node.kind == "random" for value in node.outputs]
        self.draws = bool(drawn)
        variables = [node.outputs[0] for node in b.nodes if node.kind == "variable"]
        self.differentiates = bool(variables)
        self.varying = following(b.nodes, [*weights.values(), *drawn, *variables])
        self.moved = following(b.nodes, [] if self.site is None else [self.site])
        self.products = [
            node for node in nodes if isinstance(node.run, Product) and node.inputs[1] in b.adapted
        ]
        for node in self.products:
            node.run.recurs = node.inputs[0] not in self.varying  # type: ignore[attr-defined]
        for value in [v for v in weights.values() if self.forms.get(v) == {LINEAR, TRANSPOSED}]:
            self.forms[value] = {LINEAR}
            for node in self.products:
                if node.inputs[1] == value and node.forms[1] == TRANSPOSED:
                    node.run.flips = True  # type: ignore[attr-defined]
        self.writes = bool(b.statistics or trace.counters)
        self._check(guards, runs)
        self._schedule()

    def opened(
        self,
        arguments: Sequence[Tensor],
        found: Sequence[Any],
        tasks: int,
        mask: Tensor | None = None,
    ) -> Values:
        """Return the values before any node has run."""
        values: Values = [None] * len(self.lowered.shapes)
        for number, tensor in zip(self.trace.sources, (*arguments, *found), strict=True):
            values[number] = tensor
        for number, tensor in self.trace.literals.items():
            values[number] = tensor
        values[self.lowered.tasks], values[self.lowered.mask] = tasks, mask
        return values

    def result(self, values: Values) -> Any:
        if self.is_single:
            return values[self.results[0]]
        leaves = [values[v] if isinstance(v, Ref) else v for v in self.results]
        return tree_unflatten(leaves, self.trace.structure)

    def size(self, nodes: Iterable[Node]) -> int:
        """Return the bytes that the nodes make for one task."""
        b = self.lowered
        made = (v for n in nodes if n.kind not in ("view", "stop") for v in n.outputs)
        return sum(math.prod(b.shapes[v]) * b.dtypes[v].itemsize for v in made if v in b.batched)

    def shared_size(self) -> int:
        """Return the number of entries in the model's own tensors."""
        return sum(math.prod(self.lowered.shapes[value]) for value in self.names)

    def is_unconditional(self, x: Any, other: Any) -> bool:
        """Tell whether the graph holds for other inputs of the same shapes as well."""
        if self.guards.nodes:
            return False
        if isinstance(x, Tensor):
            return isinstance(other, Tensor)
        (leaves, structure), (others, other_structure) = tree_flatten(x), tree_flatten(other)
        pairs = zip(leaves, others, strict=False)
        return structure == other_structure and all(a is b or torch.is_tensor(a) for a, b in pairs)

    @cached_property
    def padded(self) -> "Graph | None":
        """This graph for padded tasks, if the padding can be kept from changing any result."""
        if self.trace.reads_sizes or self.guards.nodes:
            return None
        graph = Graph(self.trace, *self._how, is_padded=True)
        padded, shapes = graph.lowered.padded, graph.lowered.shapes
        for node in graph.nodes:
            if node.kind != "masked" and not padded.isdisjoint(node.inputs):
                rows = {shapes[v][:1] for v in (*node.inputs, node.outputs[0]) if v in padded}
                is_weight = isinstance(node.run, Product) and padded.intersection(node.inputs[1:])
                if not node.rowwise or len(rows) > 1 or is_weight:
                    return None
        is_loss = graph.is_single and not shapes[graph.outputs[0]]
        return graph if is_loss or padded.issuperset(graph.outputs) else None

    def _check(self, guards: list[Node], runs: bool) -> None:
        if runs and not following(self.lowered.nodes, self.names).isdisjoint(
            value for guard in guards for value in guard.inputs
        ):
            raise Refusal("reads in Python a value that may differ between the runs")
        for guard in guards:
            if not self.varying.isdisjoint(guard.inputs):
                raise Refusal("reads in Python a value that adaptation or chance changes")
            if not self.moved.isdisjoint(guard.inputs):
                raise Refusal("reads in Python a value that the attack changes")
        written = {buffer for buffer, _ in self.trace.counters}
        written |= {statistic.buffer for statistic in self.lowered.statistics}
        read = (node.inputs for node in self.lowered.nodes)
        if not written.issubset(self.names) or not all(map(written.isdisjoint, read)):
            raise Refusal("reads a buffer that it also writes")
        if self.site is not None and live(self.nodes, [self.site]).isdisjoint(self.outputs):
            raise Refusal("ignores what is attacked")

    def _schedule(self) -> None:
        def part(varying: bool | None, moved: bool) -> list[Node]:
            return [
                node
                for node in self.nodes
                if varying in (None, not self.varying.isdisjoint(node.outputs))
                and moved != self.moved.isdisjoint(node.inputs)
            ]

        def stage(nodes: list[Node], *later: list[Node]) -> Stage:
            return Stage(nodes, kept.union(*(node.inputs for some in later for node in some)))

        kept = {*self.outputs, *(statistic.value for statistic in self.lowered.statistics)}
        kept |= {v for node in self.products for v in (node.inputs[0], *node.outputs)}
        kept |= {*self.weights.values(), *([] if self.site is None else [self.site])}
        varying = [node for node in self.nodes if not self.varying.isdisjoint(node.outputs)]
        after = part(None, True)
        self.fixed_before = stage(part(False, False), varying, after)
        kept |= {v for node in after for v in node.inputs if v not in self.moved}
        self.fixed_after = stage(part(False, True), varying)
        self.rest = stage(varying)
        self.before = stage(part(True, False), after)
        self.after = stage(after)


def _reader(numbers: tuple[int, ...]) -> Callable[[Values], Sequence[Any]]:
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return itemgetter(slice(numbers[0], numbers[0] + 1) if numbers else slice(0))


def following(nodes: Iterable[Node], sources: Iterable[int]) -> set[int]:
    """Return the sources and all the values that depend on them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def live(nodes: Iterable[Node], sources: Iterable[int]) -> set[int]:
    """Return the values from which a gradient can reach the sources."""
    return following((node for node in nodes if node.kind != "stop"), sources)


def _needed(nodes: list[Node], values: Iterable[int], also: Collection[Node] = ()) -> list[Node]:
    wanted, found = set(values), []
    for node in reversed(nodes):
        if node in also or not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            found.append(node)
    return found[::-1]
