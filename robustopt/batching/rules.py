"""The decorators by which a file in ``ops`` says how an operation runs on a batch of tasks.

An operator can run under ``vmap`` and still differ from a loop, so none is batched without a rule.
A test holds every registered operator to a loop over tasks, through the second derivative.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from robustopt._torch.dispatch import aten, kernel, vmapped
from robustopt.batching.nodes import Builder, Node, Ref, Step

F = TypeVar("F", bound=Callable[..., Any])


class Rule(NamedTuple):
    """``lower(builder, step)`` adds nodes, and returns their result unless that is the step's own.

    Attributes:
        always: Whether it also serves a step whose inputs all tasks share.
    """

    lower: Callable[[Builder, Step], int | None]
    always: bool


RULES: dict[Any, Rule] = {}
"""A trace keeps these operators whole, and takes any other apart."""

REWRITES: dict[Any, Callable[..., Any]] = {}
"""A trace calls these in place of an operator, so that many ways to write a layer become one."""


def rule(names: str, always: bool = False) -> Callable[[F], F]:
    """Register a `Rule` for the aten operators of these names."""

    def register(lower: F) -> F:
        RULES.update({getattr(aten, name): Rule(lower, always) for name in names.split()})
        return lower

    return register


def rewrite(*ops: Any) -> Callable[[F], F]:
    """Register a function of the operators' arguments. It may return ``NotImplemented``."""

    def register(function: F) -> F:
        REWRITES.update(dict.fromkeys(ops, function))
        return function

    return register


class PythonOp(NamedTuple):
    """Stands in a trace for a function of torch's that is no operator."""

    rule: Rule


def python_rule(lower: Callable[[Builder, Step], int | None]) -> PythonOp:
    return PythonOp(Rule(lower, True))


def rule_for(op: Any) -> Rule | None:
    """Return the operator's rule. All that torch tags as pointwise share that of addition."""
    if isinstance(op, PythonOp):
        return op.rule
    return RULES.get(op.overloadpacket) or (
        RULES[aten.add] if torch.Tag.pointwise in op.tags else None
    )


def by_vmap(b: Builder, step: Step, rowwise: bool = False, kind: str = "") -> Any:
    """Add a node that runs the step under ``vmap``."""
    run = partial(vmapped, bound(step), [value in b.batched for value in step.inputs])
    only = (lambda *x: run(*x)[0]) if step.is_list and len(step.outputs) == 1 else run
    b.add(Node(only, tuple(step.inputs), step.outputs, rowwise=rowwise, kind=kind, calls=1.5))


def bound(step: Step) -> Callable[..., Any]:
    """Return the step's operator as a function of its tensors."""
    op, args, kwargs, count = kernel(step.op), step.args, step.kwargs, len(step.inputs)
    if all(isinstance(arg, Ref) for arg in args[:count]) and len(args) >= count:
        rest = args[count:]
        return (lambda *inputs: op(*inputs, *rest, **kwargs)) if rest or kwargs else op

    def run(*inputs: Tensor) -> Any:
        given = iter(inputs)

        def filled(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return [filled(item) for item in arg]
            return next(given) if isinstance(arg, Ref) else arg

        return op(*filled(args), **{key: filled(arg) for key, arg in kwargs.items()})

    return run
