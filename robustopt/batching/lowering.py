"""Turns each step of a trace into nodes that compute it for all tasks at once."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.dispatch import aten
from robustopt._torch.trees import tensors, tree_map_only
from robustopt.batching.guards import Differs, Refusal
from robustopt.batching.nodes import Builder, Node, Ref, Step
from robustopt.batching.rules import bound, rule_for
from robustopt.batching.trace import Trace


def lower(
    trace: Trace,
    batched: Iterable[int],
    adapted: Iterable[int],
    site: int | None,
    padded: Iterable[int],
) -> tuple[Builder, list[int]]:
    """Return the nodes of a trace and, for each traced value, the one that they use.

    Args:
        trace: What one task does.
        batched: The given values that differ between tasks.
        adapted: Those among them that adapt.
        site: A value that must stay one of its own, since an adversary will move it.
        padded: The given values whose first axis holds padding, which reductions must leave out.
    """
    b, same = Builder(trace.values, batched, adapted, padded), list(range(len(trace.values)))
    for step in trace.steps:
        args, kwargs = tree_map_only(Ref, lambda v: Ref(same[v]), (step.args, step.kwargs))
        if not step.tracked:
            args = tree_map_only(Ref, lambda v: Ref(b.detached(v)), args)
        step = step._replace(args=args, kwargs=kwargs)
        if site in step.outputs:
            x, how = b.broadcast(args[0]), {"rowwise": True, "kind": "view"}
            same[site] = b.apply(lambda x: x, [x], b.shapes[x], vjps=[lambda g, *_: g], **how)
        elif (result := _lowered(b, step)) is not None:
            out = step.outputs[0]
            same[out] = result if b.dtypes[result] == b.dtypes[out] else b.converted(result, out)
    return b, same


def _lowered(b: Builder, step: Step) -> int | None:
    """Add the step's nodes. Return its result, if that is not the traced value."""
    shared, rule = b.batched.isdisjoint(step.inputs), rule_for(step.op)
    if step.outcome is not None:
        b.add(_guard(step, shared))
    elif rule and (rule.always or not shared):
        return rule.lower(b, step)
    elif shared and step.outputs and torch.Tag.nondeterministic_seeded not in step.op.tags:
        b.add(Node(bound(step), tuple(step.inputs), step.outputs))
    else:
        raise Refusal(f"uses {step.op.name()}, which is not known to batch exactly")
    return None


def _guard(step: Step, shared: bool) -> Node:
    """Check that Python would get to know the same about the values as it did in the trace."""
    run = bound(step)

    def check_each(x: Tensor) -> Any:
        if not (agree := x == step.outcome).all():
            raise Differs(agree.flatten() if agree.any() else None, x.dtype != torch.bool)
        return ()

    def check_shared(*inputs: Tensor) -> Any:
        made = tensors(result := run(*inputs))
        if ([tensor.shape for tensor in made] or result) != step.outcome:
            raise Differs
        return made[0] if len(made) == 1 else made

    if not shared and step.op is not aten._local_scalar_dense.default:
        raise Refusal(f"uses {step.op.name()}, whose result depends on each task's values")
    check: Any = check_shared if shared else check_each
    return Node(check, tuple(step.inputs), step.outputs, kind="guard")
