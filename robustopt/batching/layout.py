"""How the stacked learner keeps each adapted parameter, judged from all that reads it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from robustopt.batching.backward import Backward
from robustopt.batching.factors import Form
from robustopt.batching.graph import Graph
from robustopt.batching.nodes import Node


@dataclass(frozen=True, eq=False)
class Layout:
    """The graphs of a batch.

    Attributes:
        support: The model on the support set.
        query: The model on the queries, unless they are not looked at.
        start: Gives the weights that begin at a function of the support set, if there are any.
        shapes: The shape of each adapted parameter, by name.
        whole: The parameters that must be kept as they are, since the rule or a rate needs that.
        has_runs: Whether the other parameters and the buffers differ between tasks too.
        estimates: What the engine has worked out about its costs.
    """

    support: Graph
    query: Graph | None
    start: Graph | None
    shapes: Mapping[str, torch.Size]
    whole: Collection[str]
    has_runs: bool
    estimates: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def graphs(self) -> list[Graph]:
        return [graph for graph in (self.support, self.query, self.start) if graph]

    @cached_property
    def forms(self) -> dict[str, Any]:
        """For each parameter a `Form`, `ROW`, or None for a plain copy ``[tasks, *shape]``."""
        found = {}
        for name in self.shapes:
            wishes = [c.forms[c.weights[name]] for c in self.graphs if name in c.weights]
            forms = set().union(*wishes)
            found[name] = forms.pop() if len(forms) == 1 and name not in self.whole else None
        return found

    @cached_property
    def copies(self) -> list[str]:
        """The parameters that step along a gradient of their own."""
        return [name for name in self.support.weights if not isinstance(self.forms[name], Form)]

    @cached_property
    def taps(self) -> list[tuple[str, Node]]:
        """The products from whose inputs and gradients the other parameters step."""
        names = {value: name for name, value in self.support.weights.items()}
        taps = [(names[node.inputs[1]], node) for node in self.support.products]
        return [(name, node) for name, node in taps if isinstance(self.forms[name], Form)]

    @cached_property
    def wanted(self) -> list[int]:
        """The values at which an update needs gradients."""
        copies = [self.support.weights[name] for name in self.copies]
        return copies + [node.outputs[0] for _, node in self.taps]

    @cached_property
    def steps(self) -> list[tuple[str, int | None, bool]]:
        """For each of those: the parameter, the rows that it multiplied, and if as a transpose."""
        taps = [
            (name, node.inputs[0], getattr(node.run, "flips", False)) for name, node in self.taps
        ]
        return [(name, None, False) for name in self.copies] + [*taps]

    @cached_property
    def backward(self) -> Backward | None:
        return Backward.of(self.support, self.wanted)

    @cached_property
    def attack_backwards(self) -> dict[Graph, Backward | None]:
        return {c: Backward.of(c, [c.site]) for c in self.graphs if c.site is not None}

    @cached_property
    def entry(self) -> tuple[str, Form] | None:
        """The weight that alone reads the inputs, as rows of samples, and reads nothing else."""
        names = {_entry(graph) for graph in (self.support, self.query) if graph}
        return names.pop() if len(names) == 1 and self.start is None else None

    @cached_property
    def itemsize(self) -> int:
        return max(dtype.itemsize for dtype in self.dtypes)

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        return {dtype for dtype in self.support.lowered.dtypes if dtype.is_floating_point}

    @cached_property
    def span_width(self) -> int:
        """How many rows span all that the entry's weight and inputs can become."""
        support = self.support
        node = _first_product(support)
        assert node is not None
        samples, hidden = support.lowered.shapes[node.outputs[0]]
        return samples + hidden * (support.site in support.arguments)

    def copied(self, updates: int, without: Collection[str] = ()) -> int:
        """Return how many weights each task has a copy of, after this many updates."""
        thin = set(without)
        for name, node in self.taps:
            rows, size = self.support.lowered.shapes[node.inputs[0]][0], self.shapes[name].numel()
            outputs = self.support.lowered.shapes[node.outputs[0]][-1]
            recurs = node.inputs[0] not in self.support.varying | self.support.moved
            shape = size // outputs, outputs
            if self.forms[name].kind.pays(shape, rows * (1 if recurs else updates), recurs):
                thin.add(name)
        return sum(math.prod(shape) for name, shape in self.shapes.items() if name not in thin)


def _first_product(graph: Graph) -> Node | None:
    """Return the product that alone reads the graph's one input, if need be flattened."""
    if len(graph.arguments) != 1:
        return None
    value, shapes = graph.arguments[0], graph.lowered.shapes
    rows = shapes[value][0], math.prod(shapes[value][1:])
    for _ in range(2):
        readers = [node for node in graph.nodes if value in node.inputs]
        if len(readers) != 1 or value in graph.outputs:
            return None
        if readers[0] in graph.products:
            return readers[0] if readers[0].inputs[0] == value and shapes[value] == rows else None
        value = readers[0].outputs[0]
        if not graph.lowered.is_reshape(value):
            return None
    return None


def _entry(graph: Graph) -> tuple[str, Form] | None:
    node = _first_product(graph)
    if node is None or sum(node.inputs[1] in other.inputs for other in graph.nodes) > 1:
        return None
    return graph.names[node.inputs[1]], node.forms[1]
