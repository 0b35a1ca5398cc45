"""Chooses how a batch is run. Every choice of path is made here.

A fast path is taken only where it is known to be exact: the model was traced, each of its
operations has a rule, and its code has just done the same again. An audit checks that now and then.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.devices import keep_freed_memory, rounds_products
from robustopt._torch.dispatch import is_autocast
from robustopt._torch.modules import has_global_hooks
from robustopt._torch.trees import tensors
from robustopt.adversaries import Adversary
from robustopt.algorithms.descent import Descent, Order
from robustopt.algorithms.reptile import reptile_objective
from robustopt.batching.cache import Memo, Subject, shapes
from robustopt.batching.graph import Graph
from robustopt.batching.guards import Differs, Refusal
from robustopt.batching.layout import Layout
from robustopt.batching.survey import Survey
from robustopt.batching.trace import UNSTEADY
from robustopt.engine.audit import discrepancy, is_due
from robustopt.engine.costs import is_span_cheaper, why_loop_is_cheaper
from robustopt.engine.jobs import Job, Kind, Path, Plan
from robustopt.engine.run import Runner
from robustopt.learners.stacked import Run
from robustopt.tasks import AnyTasks, Tasks, call

_TRUSTED = 30
"""After a batch has taken the loop, this many like it follow without a new look at the model."""

_REPEATS = 32
"""An audit runs the model's code as often as the loop would, up to this many times."""


class Planner:
    """Plans the batches of one adapter. A path that is forced is an error where it is not exact."""

    def __init__(self, runner: Runner, forced: Kind | None, compiled: bool) -> None:
        self._runner, self._forced, self._compiled = runner, forced, compiled
        self._runs, self._loss, self._rule = runner.runs, runner.loss, runner.rule
        self._traces, self._layouts, self.verdicts = runner.runs[0].traces, Memo(), Memo()
        keep_freed_memory()

    def plans(self, tasks: AnyTasks, job: Job) -> list[Plan]:
        """Return one plan, or one for each group of tasks that are alike."""
        if not len(tasks) or len(tasks) % len(self._runs):
            raise ValueError(f"{len(tasks)} tasks cannot be shared among {len(self._runs)} run(s).")
        unlabelled = tasks.query_y is None if isinstance(tasks, Tasks) else tasks[0][3] is None
        own_objective = job.is_training and self._runs[0].objective is not None
        if unlabelled and not (own_objective or (job.outputs and job.attack is None)):
            raise ValueError("query_y is None, but a loss or an attack on the queries needs it.")
        for run in self._runs:
            if run.is_lazy:
                run.materialise(next(iter(tasks))[0])
        return self._plans(tasks, job, None)

    def _plans(self, tasks: AnyTasks, job: Job, places: Tensor | None) -> list[Plan]:
        if reason := self._why_not_read(tasks):
            return [self._loop(tasks, reason, places)]
        assert isinstance(tasks, Tasks)
        modes = self._runs[0].module is not None and self._runs[0].module.training
        key = job.order, job.is_training, job.attack is None, modes, shapes(*vars(tasks).values())
        if (loop := next(self.verdicts.get(key, iter(())), None)) is not None:
            return [Plan(loop, tasks, places)]
        try:
            return [self._audited(partial(self._batched, tasks, job, places), job, modes)]
        except _Divided as division:
            places = torch.arange(len(tasks), device=tasks.device) if places is None else places
            parts = [(tasks[group].trimmed(), job, places[group]) for group in division.groups]
            return [plan for part in parts for plan in self._plans(*part)]
        except Refusal as refusal:
            self._traces.changes += 1
            reason = str(refusal) if isinstance(refusal, _Reason) else f"the model {refusal}"
            plan = self._loop(tasks, reason, places)
            self.verdicts.pop(key, None)
            self.verdicts.of(key, lambda: repeat(plan.path, _TRUSTED))
            return [plan]

    def _audited(self, make: Callable[[], Plan], job: Job, mode: bool) -> Plan:
        """Return the plan that ``make`` gives, unless an audit is due and fails."""
        traces, guarded = self._traces, self._traces.guarded
        plan = make()
        # Code that has changed starts a new schedule, though ever more rarely if it keeps changing.
        kind = job.order, job.is_training, mode, plan.path.kind, traces.changes.bit_length()
        assert isinstance(plan.tasks, Tasks)
        traces.uses[kind] += 1
        if not is_due(traces.uses[kind]) or plan.tasks.device.type == "meta":
            return plan
        passes = len(plan.tasks) * (plan.updates + 1) if traces.guarded > guarded else 0
        if any(make().graphs != plan.graphs for _ in range(min(passes, _REPEATS))):
            traces.distrust = f"the model or the loss {UNSTEADY}"
        elif share := discrepancy(self._runner, plan, job):
            traces.distrust = (
                f"a batch differed from the loop by {share:.1%}, perhaps because the model or the "
                "loss keeps state in Python"
            )
        if traces.distrust is None:
            return plan
        if self._forced is None:
            warnings.warn(f"Tasks now run one by one: {traces.distrust}.", stacklevel=2)
        raise _Reason(traces.distrust)

    def _why_not_read(self, tasks: AnyTasks) -> str | None:
        if self._forced == "loop":
            return "it was asked for"
        if not isinstance(tasks, Tasks):
            return "the tasks come as a list"
        for run in self._runs:
            if run.describe is None:
                return f"no plugin describes the inner update of {type(run.learner).__name__}"
        return "a global module hook is registered" if has_global_hooks() else self._traces.distrust

    def _batched(self, tasks: Tasks, job: Job, places: Any) -> Plan:
        descents = [run.describe() for run in self._runs]
        surveys = [Survey(descent.module) for descent in descents]
        subject, descent = _subject(descents, surveys, tasks), descents[0]
        runs = [Run.of(s.tensors, d.schedule) for d, s in zip(descents, surveys, strict=True)]
        rule, objective = self._rule, self._runs[0].objective if job.is_training else None
        both = rule.adversary, job.on_queries(rule, objective)
        adversaries = [adversary for adversary in both if adversary is not None]
        found: dict[Any, Any] = {}

        def read(subject: Subject, function: Any, *batch: Any, attacked: bool = False) -> Graph:
            try:
                site = rule.site if attacked else None
                graph, given = self._traces.model(subject, function, batch, site)
            except Differs as difference:
                raise _branching(difference, subject) from None
            found[graph] = [None if n else t for n, t in zip(graph.found, given, strict=True)]
            return graph

        start, sizes = None, {name: runs[0].tensors[name].shape for name in subject.adapted}
        if descent.start is not None:
            start = read(subject, descent.start, tasks.support_x, tasks.support_y)
            begun = {n: w for n, w in start.trace.example.items() if n in sizes}
            survey = subject.survey.holding(begun)
            subject = replace(subject, survey=survey, state=(subject.state, survey.state))
            sizes |= {name: weight.shape for name, weight in begun.items()}
        unseen = objective is not None and not job.both
        support = query = read(subject, call, tasks.support_x, attacked=bool(adversaries))
        alike = shapes(tasks.support_x) == shapes(tasks.query_x)
        if not (unseen or (alike and support.is_unconditional(tasks.support_x, tasks.query_x))):
            # A graph of their own, since the queries' code may find other tensors.
            subject = replace(subject, state=(subject.state, "queries"))
            query = read(subject, call, tasks.query_x, attacked=bool(adversaries))
        layout = self._layout(support, None if unseen else query, start, runs, sizes)
        _check_found(found, surveys[0], runs)
        if tasks.is_padded and not all(graph.is_rowwise for graph in layout.graphs):
            raise _by_size(tasks, layout, subject)

        losses = [(self._loss, support, tasks.support_y)]
        if not objective and (job.attack is not None or not job.outputs):
            losses.append((job.loss or self._loss, query, tasks.query_y))
        criteria = []
        for loss in losses:
            try:
                criterion, found[criterion] = self._traces.loss(*loss)
            except Refusal as refusal:
                raise _Reason(f"the loss {refusal}") from None
            criteria.append(criterion)
            if _reads_prior(found[criterion], surveys[0], runs):
                raise _Reason("the loss reads the model")
        if places is not None and any(graph.writes for graph in layout.graphs):
            raise _Reason("running statistics need the tasks in their order")

        order = descent.limited(job.order)
        updates = 0 if descent.is_solved else rule.updates(order)
        path = self._path(layout, runs, tasks, adversaries, objective, order, updates)
        return Plan(path, tasks, places, layout, order, updates, criteria, runs, found)

    def _layout(
        self, support: Graph, query: Any, start: Any, runs: list[Run], sizes: Any
    ) -> Layout:
        whole = frozenset(sizes if self._rule.reads_weights else _with_many_rates(runs))
        if start is not None:
            whole = whole.union(start.trace.example)
        make = partial(Layout, support, query, start, sizes, whole, len(runs) > 1)
        return self._layouts.of((support, query, start, whole, *sizes.values()), make)

    def _path(
        self,
        layout: Layout,
        runs: list[Run],
        tasks: Tasks,
        adversaries: list[Adversary],
        objective: Any,
        order: Order,
        updates: int,
    ) -> Path:
        why_not = _why_not_span(layout, runs, tasks, adversaries, objective)
        if self._rule.is_multi_step(order):
            why_not = why_not or "the loss looks at the queries after each step"
        if self._forced == "span" and why_not:
            raise _Reason(why_not)
        if self._forced:
            return Path(self._forced, "it was asked for")
        cost = partial(why_loop_is_cheaper, layout, len(tasks), updates, order)
        if not why_not and is_span_cheaper(layout) and (self._compiled or not cost(True)):
            return Path("span", "the model starts with a linear layer on wide inputs")
        if not self._compiled and (reason := cost(False)):
            raise _Reason(reason)
        return Path("stacked", why_not or "the span would cost more than it saves")

    def _loop(self, tasks: AnyTasks, reason: str, places: Tensor | None) -> Plan:
        if self._forced not in (None, "loop"):
            raise ValueError(f"path={self._forced!r} is not possible here: {reason}.")
        return Plan(Path("loop", reason), tasks, places)


class _Reason(Refusal):
    """A refusal that is not about what the model's code does."""


class _Divided(Exception):
    """The tasks can be batched in groups, each given as a mask."""

    def __init__(self, groups: Sequence[Tensor]) -> None:
        self.groups = groups


def _branching(difference: Differs, subject: Subject) -> BaseException:
    if difference.by_number or subject.has_runs or difference.agreeing is None:
        return Refusal("reads in Python a value that differs between the tasks")
    return _Divided([difference.agreeing, ~difference.agreeing])


def _by_size(tasks: Tasks, layout: Layout, subject: Subject) -> BaseException:
    if subject.has_runs or any(graph.writes for graph in layout.graphs):
        return Refusal("may mix samples, so it must not see padding")
    masks = [mask for mask in (tasks.support_mask, tasks.query_mask) if mask is not None]
    kinds = torch.stack([mask.sum(1) for mask in masks], 1).unique(dim=0, return_inverse=True)[1]
    return _Divided([kinds == kind for kind in kinds.unique()])


def _subject(descents: list[Descent], surveys: list[Survey], tasks: Tasks) -> Subject:
    adapted, device = tuple(descents[0].rates), tasks.device.type
    for descent, survey in zip(descents[1:], surveys[1:], strict=True):
        if survey.settings != surveys[0].settings or tuple(descent.rates) != adapted:
            raise _Reason("the runs differ in more than their parameters, buffers and rates")
    casts = is_autocast(device) and torch.get_autocast_dtype(device)
    return Subject(surveys[0], adapted, len(descents) > 1, (surveys[0].state, casts))


def _with_many_rates(runs: list[Run]) -> set[str]:
    rates = (item for run in runs for step in run.rates for item in step.items())
    return {name for name, rate in rates if isinstance(rate, Tensor) and rate.numel() > 1}


def _reads_prior(found: list[Tensor], survey: Survey, runs: list[Run]) -> bool:
    prior = (id(survey.tensors[name]) for name in runs[0].rates[0])
    return bool(found) and not set(map(id, found)).isdisjoint(prior)


def _check_found(found: dict[Graph, list[Tensor | None]], survey: Survey, runs: list[Run]) -> None:
    others = [tensor for given in found.values() for tensor in given if tensor is not None]
    if _reads_prior(others, survey, runs):
        raise Refusal("reaches an adapted weight through a closure or a plain list")
    if others and len(runs) > 1:
        raise Refusal("reads a tensor that is no parameter or buffer, and may differ between runs")


def _why_not_span(
    layout: Layout, runs: list[Run], tasks: Tasks, adversaries: list[Adversary], objective: Any
) -> str | None:
    if layout.entry is None:
        return "the model does not start with an adapted, untied linear layer"
    if layout.entry[0] in _with_many_rates(runs):
        return "a rate for each weight leaves the span"
    if objective not in (None, reptile_objective):
        return "the meta-objective reads the whole weights"
    for adversary in adversaries if layout.support.site in layout.support.arguments else ():
        if not getattr(adversary, "stays_in_span", False):
            return f"{type(adversary).__name__}, with these settings, leaves the span"
    (x,) = tensors(tasks.support_x)
    if any(tensor.requires_grad for tensor in tensors(x, tasks.query_x)):
        return "the inputs need gradients"
    rounded = x.dtype == torch.float32 and rounds_products(x.device)
    if x.dtype not in (torch.float32, torch.float64) or rounded:
        return "the span needs products in full float32 or float64"
    if layout.span_width >= x.shape[2:].numel():
        return "the inputs are no wider than their span"
    return None
