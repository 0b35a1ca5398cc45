"""Holds a batched path to the loop, which runs the model's own code.

A trace can miss state that lives in Python. So now and then one task runs both ways, and if the
results differ, the adapter takes the loop from there on.
"""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from robustopt._torch.borrowing import scratch_buffers
from robustopt._torch.dispatch import WithoutChance, is_autocast
from robustopt._torch.trees import tensors
from robustopt.algorithms.descent import Order
from robustopt.engine.jobs import Job, Path, Plan
from robustopt.engine.run import Runner

_STEPS = 2
"""Two inner steps show all that more would, with less rounding and at less cost."""


def is_due(call: int) -> bool:
    return call in (1, 16, 128) or call % 1024 == 0


def discrepancy(runner: Runner, plan: Plan, job: Job) -> float | None:
    """Return the share by which the plan's results differ from the loop's, if beyond rounding.

    The audit leaves out the adversaries, which magnify rounding, and holds random draws constant.
    """
    rule, each = runner.rule, len(plan.tasks) // len(runner.runs)
    steps = min(_STEPS, rule.steps_at(plan.order))
    rule = rule.replace(
        steps=steps, test_steps=None, step_weights=None, adversary=None, query_adversary=None
    )
    runner = replace(runner, runs=runner.runs[:1], rule=rule, memory=None)
    updates, tasks = min(steps, plan.updates), plan.tasks[: min(2, each)]
    plan = replace(plan, tasks=tasks, runs=plan.runs[:1], updates=updates)
    job = job._replace(attack=None, both=False, each=True)
    assert plan.descent is not None
    model, device = plan.descent.module, tasks.device.type
    dtypes = {w.dtype for w in model.parameters()} | (plan.layout.dtypes if plan.layout else set())
    dtypes |= {torch.get_autocast_dtype(device)} if is_autocast(device) else set()
    precision = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
    # Other devices may round float32 products to ten bits.
    is_coarse = precision > 1e-10 and device != "cpu"
    tolerance = min(0.5, max(10 * precision**0.5, 0.05 * is_coarse))
    given = tensors(*model.parameters(), *plan.found.values())
    weights = [weight for weight in given if weight.requires_grad and weight.is_leaf]
    with ExitStack() as stack:
        stack.enter_context(scratch_buffers())
        if plan.layout is None or any(graph.draws for graph in plan.graphs):
            stack.enter_context(WithoutChance())
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        share = None
        # Rounding can tip one task over a kink, so a second must confirm a difference.
        for task in reversed(range(len(tasks))):
            found = _summary(runner, plan, job, task, weights)
            try:
                looped = Plan(Path("loop", "it is the reference"), tasks[task : task + 1])
                expected = _summary(runner, looped, job, 0, weights)
            except NotImplementedError:  # Torch lacks a derivative that only the loop needs.
                return None
            error, size = (found - expected).norm(), expected.norm()
            if not error > tolerance * size + min(100 * precision, 1e-3):
                return None
            share = float(error / size)
    return share


def _summary(runner: Runner, plan: Plan, job: Job, task: int, weights: list[Tensor]) -> Tensor:
    """Return one task's outputs, or else its gradient or its loss, as a vector."""
    results = list(runner.results(plan, job))
    if job.outputs:
        parts = zip(*(tensors(result.outputs) for result in results), strict=True)
        values = [torch.cat(part)[task] for part in parts]
    else:
        values = [torch.cat([result.losses for result in results])[task]]
        if job.order is not Order.NONE and weights and values[0].requires_grad:
            values = [*torch.autograd.grad(values, weights, None, True, materialize_grads=True)]
    return torch.cat([value.detach().flatten().cpu().double() for value in values])
