"""Carries out plans: adapts to each task, and then does a job on its queries."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from robustopt._torch.dispatch import is_autocast
from robustopt._torch.trees import tree_leaves, tree_map, tree_map_only
from robustopt.adversaries import Adversary
from robustopt.batching.guards import PLAIN
from robustopt.engine.chunking import chunks
from robustopt.engine.costs import chunk_size
from robustopt.engine.jobs import Job, Plan
from robustopt.engine.wrapped import Wrapped
from robustopt.learners.span import SpanLearner
from robustopt.learners.stacked import StackedLearner
from robustopt.objectives import Loss, Objective
from robustopt.rule import Learner, Rule, attacked
from robustopt.tasks import AnyTasks, Inputs, Tasks, joined, plain, unbound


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
        return self._loop(plan.tasks, job) if plan.layout is None else self._batched(plan, job)

    def assembled(self, tasks: AnyTasks, plans: list[Plan], parts: list[Any]) -> Any:
        """Join the plans' outputs as ``[tasks, queries, ...]``, in the order of the tasks."""
        if strange := [x for x in tree_leaves(parts[0]) if not isinstance(x, (Tensor, *PLAIN))]:
            raise TypeError(
                f"The model returns a {type(strange[0]).__name__}, which cannot be stacked over "
                "tasks. Let it return tensors, or tuples or mappings of them."
            )
        if not isinstance(tasks, Tasks):
            return tree_map(_padded, *parts)
        if plans[0].places is None:
            return joined(parts)
        rows, ordered = (task for part in parts for task in unbound(part, None)), {}
        for plan in plans:
            assert isinstance(plan.tasks, Tasks) and plan.places is not None
            mask = tasks.query_mask if plan.tasks.query_mask is None else None
            for place in plan.places.tolist():
                ordered[place] = _placed(next(rows), None if mask is None else mask[place, None])
        return joined([ordered[place] for place in range(len(tasks))])

    def _loop(self, tasks: AnyTasks, job: Job) -> Iterator[Result]:
        each, mask = len(tasks) // len(self.runs), getattr(tasks, "query_mask", None)
        for index, task in enumerate(tasks):
            run, (support_x, support_y, x, y) = self.runs[index // each], map(plain, task)
            learner, support = run.open(job.order, self.rule), Objective(self.loss, support_y)
            with run.kernels(learner):
                self.rule.adapt(learner, support_x, support, self._on_queries(job))
            query = Objective(job.loss or self.loss, y)
            with run.kernels():
                loss, outputs = self._result(learner, lambda x=x: x, query, job)
            losses = None if loss is None else loss[None]
            yield Result(losses, _placed(outputs, None if mask is None else mask[index, None]))

    def _batched(self, plan: Plan, job: Job) -> Iterator[Result]:
        layout, span = plan.layout, plan.path.kind == "span"
        assert layout is not None and isinstance(plan.tasks, Tasks)
        most = chunk_size(layout, plan.updates, plan.order, span, self.memory)
        device = plan.tasks.device.type
        for runs, tasks in chunks(len(plan.runs), plan.tasks, most):
            # A trace holds the casts that autocast made.
            with torch.autocast(device, enabled=False) if is_autocast(device) else nullcontext():
                build = SpanLearner if span else StackedLearner
                learner = build(layout, plan.runs[runs], plan.found, len(tasks), plan.order)
                learner.is_solved = not plan.updates
                result = self._chunk(learner, plan, tasks, job)
            yield result

    def _chunk(self, learner: StackedLearner, plan: Plan, tasks: Tasks, job: Job) -> Result:
        sets = (tasks.support_y, tasks.support_mask), (tasks.query_y, tasks.query_mask)
        objectives = [c.bind(plan.found[c], *s) for c, s in zip(plan.criteria, sets, strict=False)]
        support = learner.support(_without_padding(tasks.support_x, tasks.support_mask))
        self.rule.adapt(learner, support, objectives[0], self._on_queries(job))
        x, mask = tasks.query_x, tasks.query_mask
        queries = partial(
            learner.query, _without_padding(x, mask), self._on_queries(job) is not None
        )
        loss, outputs = self._result(learner, queries, objectives[-1], job)
        learner.write_buffers()
        return Result(loss, _without_padding(outputs, mask))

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
            outputs = learner(x)
            loss = None if job.outputs else objective.each(outputs)
        wanted = job.outputs or job.both
        return Result(loss, tree_map_only(Tensor, Tensor.detach, outputs) if wanted else None)


def _own_objective(objective: Callable[..., Tensor], learner: Learner, each: bool) -> Tensor:
    """Return each task's share of a learner's own meta-objective, which sums over any tasks."""
    ends = learner.ends()
    if not learner.task_axes:
        return objective(*ends)
    if each:
        return torch.stack([objective(*task) for task in unbound(ends, None)])
    tasks = len(ends[0][0])
    return (objective(*ends) / tasks).expand(tasks)


def _without_padding(x: Inputs, mask: Tensor | None) -> Inputs:
    """Zero the padding, so that it sets no scale and spreads no NaN."""
    if mask is None:
        return x
    return tree_map_only(
        Tensor, lambda t: t.masked_fill(~mask.view(*mask.shape, *[1] * (t.ndim - 2)), 0), x
    )


def _padded(*leaves: Any) -> Any:
    if not isinstance(leaves[0], Tensor):
        return leaves[0]
    if leaves[0].ndim == 1:
        return torch.cat(leaves)
    return pad_sequence([leaf[0] for leaf in leaves], batch_first=True)


def _placed(outputs: Any, mask: Tensor | None) -> Any:
    """Make a batch of one task's outputs, with zeros where the mask has no sample."""

    def place(tensor: Tensor) -> Tensor:
        if mask is None or not tensor.ndim:
            return tensor[None]
        return tensor.new_zeros(*mask.shape, *tensor.shape[1:]).index_put_((mask,), tensor)

    return tree_map_only(Tensor, place, outputs)
