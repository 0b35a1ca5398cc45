"""Carries out plans: adapts to each task, and then does a job on its queries."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustopt._torch.dispatch import is_autocast
from robustopt.adversaries import Adversary
from robustopt.algorithms.descent import Descent, Order
from robustopt.engine.chunking import chunks
from robustopt.engine.costs import chunk_size, graphs_at_once
from robustopt.engine.jobs import Job, Plan
from robustopt.engine.outputs import only_tensors, placed, without_padding
from robustopt.engine.wrapped import Wrapped
from robustopt.joining.learner import JoinedCopy
from robustopt.joining.union import Union
from robustopt.learner import Learner
from robustopt.learners.loop import unscored
from robustopt.learners.span import SpanLearner
from robustopt.learners.stacked import StackedLearner
from robustopt.objectives import Loss, Objective, batch_objective, posed
from robustopt.rule import Rule, attacked
from robustopt.tasks import Inputs, Scored, Tasks, repeating, unbound


class Result(NamedTuple):
    """The losses of some tasks, ``[tasks]``, and their outputs, each where the job asks for it."""

    losses: Any
    outputs: Any


@dataclass(frozen=True)
class Runner:
    """The priors of an adapter, with its settings.

    Attributes:
        memory: Megabytes that a chunk of tasks may take.
    """

    runs: list[Wrapped]
    loss: Loss
    rule: Rule
    memory: float | None

    def results(self, plan: Plan, job: Job) -> Iterator[Result]:
        """Yield the job's result for each chunk of the plan's tasks, in their order."""
        if plan.path.kind == "loop":
            return self._loop(plan.tasks, job)
        return self._joined(plan, job) if plan.layout is None else self._stacked(plan, job)

    def _loop(self, tasks: Tasks, job: Job) -> Iterator[Result]:
        each, mask = len(tasks) // len(self.runs), tasks.query_mask
        for index, (support_x, support_y, x, y) in enumerate(tasks):
            run = self.runs[index // each]
            learner = run.open(job.order, self.rule)
            if self.memory is not None and learner.descent is not None and not run.has_hooks():
                learner.segment = self._segment(learner.descent, learner.order)
                learner.kernels = partial(run.kernels, copy.copy(learner))
            support_x, loss = posed(self.loss, support_x, support_y)
            with run.kernels(learner):
                self.rule.adapt(
                    learner, support_x, Objective(loss, support_y), self._on_queries(job)
                )
            scored, loss = posed(job.loss or self.loss, x, y)
            with run.kernels(learner if isinstance(scored, Scored) else None):
                loss, outputs = self._result(learner, lambda x=scored: x, Objective(loss, y), job)
            yield Result(loss, placed(outputs, None if mask is None else mask[index, None]))

    def _stacked(self, plan: Plan, job: Job) -> Iterator[Result]:
        layout, span = plan.layout, plan.path.kind == "span"
        assert layout is not None and plan.descent is not None
        order = Order.FIRST if plan.descent.cg_steps else plan.order
        size = partial(chunk_size, layout, plan.updates, order, span, self.memory)
        segment, most = self._segment(plan.descent, plan.order), size(0)
        # Segments cost a second forward pass, which a chunk of twice the tasks repays.
        fewer = size(segment * plan.updates // max(self.rule.steps, 1)) if segment else 0
        if 2 * most < min(fewer, len(plan.tasks) + 1) or most < 1:
            most = fewer
        else:
            segment = 0
        device = plan.tasks.device.type
        for runs, tasks in chunks(len(plan.runs), plan.tasks, max(most, 1)):
            # A trace holds the casts that autocast made.
            with torch.autocast(device, enabled=False) if is_autocast(device) else nullcontext():
                build = SpanLearner if span else StackedLearner
                learner = build(layout, plan.runs[runs], plan.found, len(tasks), plan.order)
                learner.is_solved, learner.descent = not plan.updates, plan.descent
                learner.segment = segment
                result = self._chunk(learner, plan, tasks, job)
            yield result

    def _chunk(self, learner: StackedLearner, plan: Plan, tasks: Tasks, job: Job) -> Result:
        sets = (tasks.support_y, tasks.support_mask), (tasks.query_y, tasks.query_mask)
        objectives = [c.bind(plan.found[c], *s) for c, s in zip(plan.criteria, sets, strict=False)]
        x, mask = posed(self.loss, tasks.support_x, tasks.support_y)[0], tasks.support_mask
        support = learner.support(repeating(x, mask), mask)
        self.rule.adapt(learner, support, objectives[0], self._on_queries(job))
        x, mask = tasks.query_x, tasks.query_mask
        x = x if job.outputs else posed(job.loss or self.loss, x, tasks.query_y)[0]
        queries = partial(
            learner.query, repeating(x, mask), mask, self._on_queries(job) is not None
        )
        loss, outputs = self._result(learner, queries, objectives[-1], job)
        learner.write_buffers()
        return Result(loss, without_padding(outputs, mask))

    def _joined(self, plan: Plan, job: Job) -> Iterator[Result]:
        run = self.runs[0]
        for _, tasks in chunks(1, plan.tasks, max(1, graphs_at_once(plan, self.memory))):
            try:
                result = self._union(plan, tasks, job)
            except (TypeError, AttributeError, RuntimeError, ValueError, LookupError) as error:
                # Only running the model shows whether it can be joined. If the fault is not one of
                # joining, the loop raises it again.
                yield from self._loop(tasks, job)
                run.traces.unjoinable = str(error)
            else:
                yield result

    def _union(self, plan: Plan, tasks: Tasks, job: Job) -> Result:
        assert plan.descent is not None
        sets = (tasks.support_y, tasks.support_mask), (tasks.query_y, tasks.query_mask)
        support, query = map(Union.of, (tasks.support_x, tasks.query_x), *zip(*sets, strict=True))
        learner = JoinedCopy(plan.descent, job.order, self.rule.site, support)
        if learner.order is Order.NONE:
            learner.release()
        with self.runs[0].kernels(learner):
            objective = batch_objective(self.loss, *sets[0])
            self.rule.adapt(learner, support.data, objective, self._on_queries(job))
        learner.union, objective = query, batch_objective(job.loss or self.loss, *sets[1])
        loss, outputs = self._result(learner, lambda: query.data, objective, job)
        learner.write_buffers()
        return Result(loss, without_padding(outputs, tasks.query_mask))

    def _segment(self, descent: Descent, order: Order) -> int:
        """Return the length of segment that needs the least memory, or 0 if none would save any."""
        is_unrolled = order is Order.SECOND and not (descent.cg_steps or self.rule.step_weights)
        return math.isqrt(self.rule.steps) if is_unrolled and self.rule.steps >= 16 else 0

    def _on_queries(self, job: Job) -> Adversary | None:
        return job.on_queries(self.rule, self.runs[0].objective)

    def _result(
        self, learner: Learner, queries: Callable[..., Inputs], objective: Objective, job: Job
    ) -> Result:
        """Do the job on an adapted learner."""
        loss: Any = None
        if job.is_training and self.runs[0].objective is not None:
            loss = _own_objective(self.runs[0].objective, learner, job.each)
            with learner.scratch_buffers():
                outputs = learner(queries()) if job.both else None
        elif job.is_training:
            loss, outputs = self.rule.query_loss(learner, queries(), objective)
        else:
            x = queries()
            if job.attack is not None:
                with learner.scratch_buffers():
                    x = attacked(job.attack, learner, x, objective)
            outputs = learner(unscored(x) if job.outputs else x)
            loss = None if job.outputs else objective.each(outputs)
        wanted = job.outputs or job.both
        losses = loss if loss is None or learner.task_axes else loss[None]
        losses = losses if losses is None or job.order is not Order.NONE else losses.detach()
        return Result(losses, only_tensors(outputs) if wanted else None)


def _own_objective(objective: Callable[..., Tensor], learner: Learner, each: bool) -> Tensor:
    """Return each task's share of a learner's own meta-objective, which sums over any tasks."""
    ends = learner.ends()
    if not learner.task_axes:
        return objective(*ends)
    if each:
        return torch.stack([objective(*task) for task in unbound(ends, None)])
    tasks = len(ends[0][0])
    return (objective(*ends) / tasks).expand(tasks)
