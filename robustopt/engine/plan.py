"""Chooses how a batch is run, and has that choice audited now and then."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.cloning import clone_module
from robustopt._torch.devices import keep_freed_memory
from robustopt._torch.modules import has_global_hooks
from robustopt._torch.trees import tensors
from robustopt.batching.cache import Memo, shapes
from robustopt.batching.guards import Refusal
from robustopt.batching.survey import Survey
from robustopt.batching.trace import UNSTEADY
from robustopt.engine.audit import discrepancy, is_due
from robustopt.engine.costs import graphs_at_once
from robustopt.engine.grouping import groups, ignores_padding, lengthened
from robustopt.engine.jobs import Job, Kind, Path, Plan
from robustopt.engine.run import Runner
from robustopt.engine.stacking import Divided, Reason, Stacker
from robustopt.objectives import ModelLoss
from robustopt.tasks import Ragged, Tasks, as_batch, is_graph

_TRUSTED = 30
"""After a batch has taken the loop, this many like it follow without a new look at the model."""

_FEWEST = 3
"""A smaller group of tasks would not repay the tracing of its shapes."""

_REPEATS = 32
"""An audit runs the model's code as often as the loop would, up to this many times."""


class Planner:
    """Plans the batches of one adapter. A path that is forced is an error where it is not exact."""

    def __init__(self, runner: Runner, forced: Kind | None, compiled: bool) -> None:
        self._runner, self._runs, self._forced = runner, runner.runs, forced
        self._traces, self._stacker = runner.runs[0].traces, Stacker(runner, forced, compiled)
        self.verdicts = Memo()
        keep_freed_memory()

    def plans(self, tasks: Tasks, job: Job) -> list[Plan]:
        """Return one plan, or one for each group of tasks that are alike."""
        if len(tasks) % len(self._runs):
            raise ValueError(f"{len(tasks)} tasks cannot be shared among {len(self._runs)} run(s).")
        own_objective = job.is_training and self._runs[0].objective is not None
        reads_none = own_objective or isinstance(job.loss or self._runner.loss, ModelLoss)
        if tasks.query_y is None and not (reads_none or (job.outputs and job.attack is None)):
            raise ValueError("query_y is None, but a loss or an attack on the queries needs it.")
        for run in self._runs:
            if run.is_lazy:
                run.materialise(next(iter(tasks))[0])
        if reason := self._why_not_batched():
            return [self._loop(tasks, reason, None)]
        return self._plans(tasks, job, None)

    def _why_not_batched(self) -> str | None:
        if self._forced == "loop":
            return "it was asked for"
        for run in self._runs:
            if run.describe is None:
                return f"no plugin describes the inner update of {type(run.learner).__name__}"
        return "a global module hook is registered" if has_global_hooks() else self._traces.distrust

    def _plans(self, tasks: Tasks, job: Job, places: Tensor | None) -> list[Plan]:
        # The padded size changes from batch to batch, and says little about the best path.
        sizes = shapes(*vars(tasks).values(), lead=2 * tasks.is_padded)
        key = self._kind(job), tasks.is_ragged, len(tasks), sizes
        if (loop := next(self.verdicts.get(key, iter(())), None)) is not None:
            return [Plan(loop, tasks, places)]
        try:
            if isinstance(tasks.support_x, Ragged) and is_graph(tasks.support_x.values[0]):
                return [self._audited(partial(self._joined, tasks, job), job)]
            if tasks.is_ragged:
                longer = self._lengthened(tasks, job) if places is None else []
                return longer or self._divided(tasks, groups(tasks), job, places)
            try:
                return [self._audited(partial(self._stacker.plan, tasks, job, places), job)]
            except Divided as division:
                parts = [group.nonzero()[:, 0].tolist() for group in division.groups]
                return self._divided(tasks, parts, job, places)
        except Refusal as refusal:
            self._traces.changes += 1
            reason = str(refusal) if isinstance(refusal, Reason) else f"the model {refusal}"
            plan = self._loop(tasks, reason, places)
            self.verdicts.pop(key, None)
            self.verdicts.of(key, lambda: repeat(plan.path, _TRUSTED))
            return [plan]

    def _divided(self, tasks: Tasks, parts: list[list[int]], job: Job, places: Any) -> list[Plan]:
        """Plan each large part of the tasks as a batch, and all the small ones as one loop."""
        is_cheap = self._forced or len(parts) == 2  # As after a branch, which has one more trace.
        fewest, each, model = 1 if is_cheap else _FEWEST, [*tasks], self._runs[0].module
        large = [part for part in parts if fewest <= len(part) < len(tasks)]
        if not large or len(self._runs) > 1:
            raise Reason("too few tasks have inputs of the same shape, or take the same branch")
        assert model is not None
        if any(m.training and getattr(m, "track_running_stats", False) for m in model.modules()):
            raise Reason("running statistics need the tasks in their order")
        places = torch.arange(len(tasks), device=tasks.device) if places is None else places
        batches = [(as_batch([each[n] for n in part]), job, places[part]) for part in large]
        plans = [plan for batch in batches for plan in self._plans(*batch)]
        if rest := sorted(set(range(len(tasks))).difference(*large)):
            others = as_batch([each[n] for n in rest])
            plans.append(self._loop(others, "too few other tasks are like these", places[rest]))
        return plans

    def _lengthened(self, tasks: Tasks, job: Job) -> list[Plan]:
        """Plan token sequences padded to one length, if that changes no result."""
        rule, traces, model = self._runner.rule, self._traces, self._runs[0].module
        # The added tokens would count towards the size of an attack.
        is_attacked = rule.adversary or job.on_queries(rule, self._runs[0].objective)
        if is_attacked or isinstance(self._runner.loss, ModelLoss) or model is None:
            return []
        if (longer := lengthened(tasks)) is None:
            return []
        traces.uses["padding"] += 1
        if is_due(traces.uses["padding"]):
            shortest = min((t.support_x for t in tasks), key=lambda x: x["attention_mask"].shape[1])
            traces.ignores_padding = ignores_padding(clone_module(model), shortest)
        plans = self._plans(longer, job, None) if traces.ignores_padding else []
        return plans if any(plan.layout for plan in plans) else []

    def _joined(self, tasks: Tasks, job: Job) -> Plan:
        descent, sets = self._runs[0].describe(), (tasks.support_x, tasks.query_x)
        graphs = [graph for x in sets for graph in (x.values if isinstance(x, Ragged) else [x])]
        Survey(descent.module)
        if len(self._runs) > 1:
            raise Reason("several runs on graphs need it")
        if self._traces.unjoinable:
            raise Refusal(f"cannot run on all tasks' graphs at once: {self._traces.unjoinable}")
        if not all(map(is_graph, graphs)) or not all(
            map(torch.is_tensor, (tasks.support_y, tasks.query_y))
        ):
            raise Reason("the tasks are not all graphs with one tensor of targets")
        is_special = descent.start or any(rate.numel() > 1 for rate in tensors(descent.schedule))
        if is_special or isinstance(self._runner.loss, ModelLoss):
            raise Reason("on graphs, a solved head, a rate for each weight or a ModelLoss needs it")
        if self._forced not in (None, "joined"):
            raise Reason("the inputs are graphs")
        order = descent.limited(job.order)
        plan = Plan(Path("joined", "the inputs are graphs"), tasks, order=order, descent=descent)
        plan = replace(plan, updates=self._runner.rule.updates(order))
        if self._forced is None and min(len(tasks), graphs_at_once(plan, None)) < 3:
            raise Reason("so few tasks, or such large graphs, gain nothing from a batch")
        return plan

    def _audited(self, make: Callable[[], Plan], job: Job) -> Plan:
        """Return the plan that ``make`` gives, unless an audit is due and fails."""
        traces, guarded = self._traces, self._traces.guarded
        plan = make()
        # Code that has changed starts a new schedule, though ever more rarely if it keeps changing.
        kind = self._kind(job), plan.path.kind, traces.changes.bit_length()
        traces.uses[kind] += 1
        if not is_due(traces.uses[kind]) or plan.tasks.device.type == "meta":
            return plan
        passes = len(plan.tasks) * (plan.updates + 1) if traces.guarded > guarded else 0
        if any(make().graphs != plan.graphs for _ in range(min(passes, _REPEATS))):
            traces.distrust = f"the model or the loss {UNSTEADY}"
        elif share := discrepancy(self._runner, plan, job):
            traces.distrust = (
                f"a batch differed from the loop by {share:.1%}, perhaps because the model or the "
                "loss keeps state in Python, or mixes different graphs"
            )
        if traces.distrust is None:
            return plan if plan.layout else make()  # The audit may have failed to join graphs.
        if self._forced is None:
            warnings.warn(f"Tasks now run one by one: {traces.distrust}.", stacklevel=2)
        raise Reason(traces.distrust)

    def _kind(self, job: Job) -> tuple[object, ...]:
        model = self._runs[0].module
        return job.order, job.is_training, job.attack is None, model is not None and model.training

    def _loop(self, tasks: Tasks, reason: str, places: Tensor | None) -> Plan:
        if self._forced not in (None, "loop"):
            raise ValueError(f"path={self._forced!r} is not possible here: {reason}.")
        return Plan(Path("loop", reason), tasks, places)
