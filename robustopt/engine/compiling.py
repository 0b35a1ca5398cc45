"""Compiles a whole meta-gradient, which ``torch.compile`` cannot do for a model's forward alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.borrowing import LENDER
from robustopt._torch.trees import tensors, tree_flatten, tree_unflatten
from robustopt.batching.cache import Memo, shapes
from robustopt.engine.jobs import Job, Plan
from robustopt.engine.run import Result, Runner
from robustopt.tasks import Tasks, joined


class Compiled:
    """Traces the engine's operations once for each plan, and compiles the trace.

    Every tensor that a plan reads is an input of the trace, and all else is part of its key.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._graphs = runner, Memo()

    def __call__(self, plan: Plan, job: Job) -> list[Result]:
        """Return the result, whose loss only hands out known gradients in ``backward()``."""
        if plan.layout is None:
            raise ValueError(f"compile=True needs a batched learner, but {plan.path.reason}.")
        if job.each or (plan.descent and plan.descent.cg_steps):
            return list(self._runner.results(plan, job))
        if not all(criterion.is_batched(plan.tasks.is_padded) for criterion in plan.criteria):
            raise ValueError("compile=True needs a loss that runs on all tasks at once.")
        leaves, structure = tree_flatten((vars(plan.tasks), plan.runs, [*plan.found.values()]))
        given = tensors(leaves)
        others = [leaf.requires_grad if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        how = (
            plan.path,
            plan.layout,
            plan.order,
            plan.updates,
            job.both,
            plan.descent and (plan.descent.optimizer, plan.descent.penalty),
            *plan.criteria,
            LENDER.get() is None,
        )

        def run(*inputs: Tensor) -> Any:
            supply = iter(inputs)
            filled = [next(supply) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            tasks, runs, found = tree_unflatten(filled, structure)
            found = dict(zip(plan.found, found, strict=True))
            own = replace(plan, tasks=Tasks(**tasks), runs=runs, found=found)
            results = list(self._runner.results(own, job))
            loss = torch.cat([result.losses for result in results]).sum()
            wanted = [x for x in inputs if x.requires_grad]
            outputs = joined([result.outputs for result in results])
            return loss.detach(), torch.autograd.grad(loss, wanted, allow_unused=True), outputs

        graph = self._graphs.of((how, shapes(*given), repr(others)), lambda: _compile(run, given))
        with torch.no_grad():
            loss, grads, outputs = graph(*(tensor.detach() for tensor in given))
        pairs = zip((x for x in given if x.requires_grad), grads, strict=True)
        weights, grads = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        return [Result(_Differentiated.apply(loss, grads, *weights)[None], outputs)]


def _compile(run: Callable[..., Any], given: list[Tensor]) -> Callable[..., Any]:
    from torch.fx.experimental.proxy_tensor import make_fx

    copies = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in given]
    return torch.compile(make_fx(run)(*copies), dynamic=False, fullgraph=True)


class _Differentiated(torch.autograd.Function):
    """A loss whose gradients are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: tuple[Tensor, ...], *_: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *scale: Tensor) -> Any:
        return None, None, *(scale[0] * grad for grad in ctx.grads)
