"""Estimates of time and memory, from the shapes in a graph. They never change a result.

Time is counted in calls: what one small operation costs, forwards and backwards.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar

from robustopt._torch.dispatch import aten
from robustopt.algorithms.descent import Order
from robustopt.batching.layout import Layout
from robustopt.batching.nodes import Node
from robustopt.engine.jobs import Plan

T = TypeVar("T")

_BYTES_AT_ONCE = 2**19
"""A call on this much memory hides its own cost, and its operands still fit in a CPU's cache."""
_BYTES_A_NODE = 2**13
"""What autograd keeps for a call and its derivatives, besides their tensors."""
_NODES_AT_ONCE = 2**12
"""The rows of more nodes than this leave a CPU's cache."""


def _remembered(estimate: Callable[..., T]) -> Callable[..., T]:
    """Keep the answers with the layout, so that they live no longer than it does."""

    @wraps(estimate)
    def look_up(layout: Layout, *how: Any) -> T:
        if (estimate, how) not in layout.estimates:
            layout.estimates[estimate, how] = estimate(layout, *how)
        return layout.estimates[estimate, how]

    return look_up


def is_span_cheaper(layout: Layout) -> bool:
    """Compare the span, which each task must factorise and copy, with thin factors."""
    assert layout.entry is not None
    width, (name, form) = layout.span_width, layout.entry
    size, features = layout.shapes[name].numel(), layout.shapes[name][form.order[0]]
    return features >= 3 * width and (width <= 96 or 8 * width**2 < size)


@_remembered
def why_loop_is_cheaper(layout: Layout, tasks: int, updates: int, span: bool) -> str | None:
    """A batch saves calls, and work that tasks or steps share. Say if it saves neither."""
    graph = layout.support
    repeats_work = updates > 1 and graph.size(graph.nodes) > 1.5 * graph.size(graph.rest.nodes)
    if tasks == 1 and not (repeats_work or (layout.backward and updates >= 4)):
        return "a single task gains nothing from a batch"
    whole = layout.itemsize * sum(shape.numel() for shape in layout.shapes.values())
    convolves = any(step.op is aten.convolution.default for step in graph.trace.steps)
    gains = repeats_work or convolves or (updates and _copies(layout, updates, span) < whole)
    if graph.lowered.is_cpu and not gains and _worth_a_chunk(layout, updates, span) <= 2:
        return "each task is large enough to keep the CPU busy"
    return None


@_remembered
def chunk_size(
    layout: Layout, updates: int, order: Order, span: bool, megabytes: float | None, segment: int
) -> int:
    """Return how many tasks to run at once, if updates are checkpointed in segments that long."""
    support, query = layout.support, layout.query
    passes = (segment or updates) if order is Order.SECOND else 0
    varying, copies = support.size(support.rest.nodes), _copies(layout, updates, span)
    each = (2 * passes + 1) * varying + (passes + 3 + (segment and updates / segment)) * copies
    each += support.size(support.nodes) - varying + (query.size(query.nodes) if query else 0) + 1
    if megabytes is not None:
        return int((1e6 * megabytes - passes * _BYTES_A_NODE * _calls(support.rest.nodes)) / each)
    if not support.lowered.is_cpu:
        return int(4e9 / each)
    budget = 128e6 + 16 * layout.itemsize * support.shared_size()
    return min(int(budget / each), max(1, _worth_a_chunk(layout, updates, span)))


def graphs_at_once(plan: Plan, megabytes: float | None) -> int:
    """Return how many tasks of graphs to join."""
    assert plan.descent is not None
    sets = plan.tasks.support_x.values, plan.tasks.query_x.values
    support, query = (max(graph.num_nodes for graph in graphs) for graphs in sets)
    matrices = [weight for weight in plan.descent.module.parameters() if weight.ndim > 1]
    each = 10 * sum(len(weight) * weight.itemsize for weight in matrices) + 1
    each *= query + support * (3 * plan.updates if plan.order is Order.SECOND else 1)
    if megabytes is not None or not matrices[0].is_cpu:
        return int(1e6 * (megabytes or 4000) / each)
    return min(int(1e9 / each), _NODES_AT_ONCE // max(support, query))


def _worth_a_chunk(layout: Layout, updates: int, span: bool) -> int:
    """Return the fewest tasks that hide what a chunk costs: its calls, and the shared weights."""
    graph, copies = layout.support, _copies(layout, updates, span)
    shared = layout.itemsize * graph.shared_size() - copies
    fixed = _BYTES_AT_ONCE * _calls(graph.nodes) + 8 * shared
    return round(fixed / (graph.size(graph.nodes) + 2 * copies + 1))


def _copies(layout: Layout, updates: int, span: bool) -> int:
    spanned = [layout.entry[0]] if span and layout.entry else []
    return layout.itemsize * layout.copied(updates, spanned)


def _calls(nodes: Iterable[Node]) -> float:
    return sum(node.calls for node in nodes)
