"""Plans a batch on a trace of the model: the stacked learner, or the span.

Either is taken only where it is known to be exact: the model was traced, each of its operations has
a rule, and its code has just done the same again.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from robustopt._torch.devices import rounds_products
from robustopt._torch.dispatch import is_autocast
from robustopt._torch.trees import tensors
from robustopt.adversaries import Adversary
from robustopt.algorithms.descent import Descent
from robustopt.algorithms.reptile import reptile_objective
from robustopt.batching.cache import Memo, Subject, shapes
from robustopt.batching.graph import Graph
from robustopt.batching.guards import Differs, Refusal
from robustopt.batching.layout import Layout
from robustopt.batching.survey import Survey
from robustopt.engine.costs import is_span_cheaper, why_loop_is_cheaper
from robustopt.engine.jobs import Job, Kind, Path, Plan
from robustopt.engine.run import Runner
from robustopt.learners.stacked import Run
from robustopt.objectives import posed
from robustopt.tasks import Scored, Tasks, call

_SHARED = "optimizer", "penalty", "cg_steps"


class Stacker:
    def __init__(self, runner: Runner, forced: Kind | None, compiled: bool) -> None:
        self._runs, self._loss, self._rule = runner.runs, runner.loss, runner.rule
        self._forced, self._compiled = forced, compiled
        self._traces, self._layouts = runner.runs[0].traces, Memo()

    def plan(self, tasks: Tasks, job: Job, places: Any) -> Plan:
        """Return the plan, or raise a `Refusal`, or `Divided` if parts of the tasks have one."""
        descents = [run.describe() for run in self._runs]
        surveys = [Survey(descent.module) for descent in descents]
        subject, descent = _subject(descents, surveys, tasks), descents[0]
        runs = [Run.of(s.tensors, d.schedule) for d, s in zip(descents, surveys, strict=True)]
        rule, objective = self._rule, self._runs[0].objective if job.is_training else None
        both = rule.adversary, job.on_queries(rule, objective)
        adversaries = [adversary for adversary in both if adversary is not None]
        found: dict[Any, Any] = {}

        def read(subject: Subject, function: Any, mask: Any, *batch: Any) -> Graph:
            try:
                site = rule.site.at(batch[0]) if adversaries and function is call else None
                graph, given = self._traces.model(subject, function, batch, site)
            except Differs as difference:
                raise _branching(difference, subject) from None
            if mask is not None:
                graph = graph.padded or _by_size(tasks, graph, subject)
            found[graph] = [None if n else t for n, t in zip(graph.found, given, strict=True)]
            return graph

        start, sizes = None, {name: runs[0].tensors[name].shape for name in subject.adapted}
        if descent.start is not None:
            start = read(
                subject, descent.start, tasks.support_mask, tasks.support_x, tasks.support_y
            )
            begun = {n: w for n, w in start.trace.example.items() if n in sizes}
            survey = subject.survey.holding(begun)
            subject = replace(subject, survey=survey, state=(subject.state, survey.state))
            sizes |= {name: weight.shape for name, weight in begun.items()}
        unseen = objective is not None and not job.both
        support_x, inner = posed(self._loss, tasks.support_x, tasks.support_y)
        query_x, outer = posed(job.loss or self._loss, tasks.query_x, tasks.query_y)
        if isinstance(query_x, Scored) and job.outputs:
            if job.attack is not None:
                raise Reason("an attack on a ModelLoss is followed by a pass without it")
            query_x = tasks.query_x
        support = query = read(subject, call, tasks.support_mask, support_x)
        alike = shapes(support_x, tasks.support_mask) == shapes(query_x, tasks.query_mask)
        if not (unseen or (alike and support.is_unconditional(support_x, query_x))):
            # A graph of their own, since the queries' code may find other tensors.
            subject = replace(subject, state=(subject.state, "queries"))
            query = read(subject, call, tasks.query_mask, query_x)
        layout = self._layout(support, None if unseen else query, start, runs, sizes, descent)
        _check_found(found, surveys[0], runs)

        losses = [(inner, support, tasks.support_y)]
        if not objective and (job.attack is not None or not job.outputs):
            losses.append((outer, query, tasks.query_y))
        criteria = []
        for loss in losses:
            try:
                criterion, found[criterion] = self._traces.loss(*loss)
            except Refusal as refusal:
                raise Reason(f"the loss {refusal}") from None
            criteria.append(criterion)
            if _reads_prior(found[criterion], surveys[0], runs):
                raise Reason("the loss reads the model")
        if places is not None and any(graph.writes for graph in layout.graphs):
            raise Reason("running statistics need the tasks in their order")

        order = descent.limited(job.order)
        updates = 0 if descent.is_solved else rule.updates(order)
        why_not_span = _why_not_span(layout, runs, tasks, adversaries, objective)
        if rule.is_multi_step(order):
            why_not_span = why_not_span or "the loss looks at the queries after each step"
        if not descent.is_plain:
            why_not_span = why_not_span or "the steps are not multiples of the loss's gradient"
        path = self._path(layout, len(tasks), why_not_span, updates)
        return Plan(path, tasks, places, layout, order, updates, criteria, runs, found, descent)

    def _layout(
        self, support: Graph, query: Any, start: Any, runs: list[Run], sizes: Any, descent: Descent
    ) -> Layout:
        is_whole = self._rule.reads_weights or not descent.is_plain or support.differentiates
        whole = frozenset(sizes if is_whole else _with_many_rates(runs))
        if start is not None:
            whole = whole.union(start.trace.example)
        make = partial(Layout, support, query, start, sizes, whole, len(runs) > 1)
        return self._layouts.of((support, query, start, whole, *sizes.values()), make)

    def _path(self, layout: Layout, tasks: int, why_not: str | None, updates: int) -> Path:
        if self._forced == "span" and why_not:
            raise Reason(why_not)
        if self._forced == "joined":
            raise Reason("the inputs are no graphs")
        if self._forced:
            return Path(self._forced, "it was asked for")
        cost = partial(why_loop_is_cheaper, layout, tasks, updates)
        if not why_not and is_span_cheaper(layout) and (self._compiled or not cost(True)):
            return Path("span", "the model starts with a linear layer on wide inputs")
        if not self._compiled and (reason := cost(False)):
            raise Reason(reason)
        return Path("stacked", why_not or "the span would cost more than it saves")


class Reason(Refusal):
    """A refusal that is not about what the model's code does."""


class Divided(Exception):
    """The tasks can be batched in groups, each given as a mask."""

    def __init__(self, groups: Sequence[Tensor]) -> None:
        self.groups = groups


def _branching(difference: Differs, subject: Subject) -> BaseException:
    if difference.by_number or subject.has_runs or difference.agreeing is None:
        return Refusal("reads in Python a value that differs between the tasks")
    return Divided([difference.agreeing, ~difference.agreeing])


def _by_size(tasks: Tasks, graph: Graph, subject: Subject) -> NoReturn:
    if subject.has_runs or graph.writes:
        raise Refusal("may mix samples, so it must not see padding")
    masks = [mask for mask in (tasks.support_mask, tasks.query_mask) if mask is not None]
    kinds = torch.stack([mask.sum(1) for mask in masks], 1).unique(dim=0, return_inverse=True)[1]
    raise Divided([kinds == kind for kind in kinds.unique()])


def _subject(descents: list[Descent], surveys: list[Survey], tasks: Tasks) -> Subject:
    adapted, device = tuple(descents[0].rates), tasks.device.type
    for descent, survey in zip(descents[1:], surveys[1:], strict=True):
        is_alike = all(getattr(descent, key) == getattr(descents[0], key) for key in _SHARED)
        if (
            survey.settings != surveys[0].settings
            or tuple(descent.rates) != adapted
            or not is_alike
        ):
            raise Reason("the runs differ in more than their parameters, buffers and rates")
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
        return "only a first linear layer with adapted weights of its own allows the span"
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
