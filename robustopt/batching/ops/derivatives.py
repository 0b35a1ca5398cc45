"""Gradients that a loss takes with respect to inputs, as a physics-informed one does.

Tasks do not interact, so one call of autograd on the whole batch gives each task its own.
"""

from typing import Any

import torch
from torch import Tensor

from robustopt.batching.guards import Refusal
from robustopt.batching.nodes import Builder, Node, Step
from robustopt.batching.rules import python_rule


@python_rule
def variable(b: Builder, step: Step) -> int:
    """Stand for ``requires_grad_()``.

    It is new in each pass, or a gradient would also reach it through the weights that earlier
    passes adapted.
    """

    def run(x: Tensor) -> Tensor:
        return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()

    x = b.broadcast(step.args[0])
    return b.apply(run, [x], b.shapes[x], rowwise=True, kind="variable")


@python_rule
def gradient(b: Builder, step: Step) -> None:
    """Stand for ``torch.autograd.grad(outputs, inputs, cotangents, create_graph=...)``."""
    outputs, inputs, cotangents, create_graph = step.args
    if not {node.outputs[0] for node in b.nodes if node.kind == "variable"}.issuperset(inputs):
        raise Refusal("differentiates by a tensor that it has not marked with requires_grad_()")
    count = len(outputs)

    def run(*given: Tensor) -> Any:
        parts = given[:count], given[2 * count :], given[count : 2 * count]
        found = torch.autograd.grad(*parts, retain_graph=True, create_graph=create_graph)
        return found[0] if len(found) == 1 else found

    given = tuple(b.broadcast(value) for value in (*outputs, *cotangents, *inputs))
    kind = "" if create_graph else "stop"
    b.add(Node(run, given, step.outputs, rowwise=True, kind=kind, calls=len(b.nodes)))
