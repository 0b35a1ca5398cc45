"""The stacked learner: a batch of tasks that adapts at once, on a trace of the model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustopt._torch.borrowing import LENDER
from robustopt._torch.trees import tensors
from robustopt.algorithms.descent import Order, Rate, at_step, descend
from robustopt.batching.backward import Backward
from robustopt.batching.factors import SMALLEST, Form, Matrix, Small, for_each
from robustopt.batching.graph import Graph, Values
from robustopt.batching.layout import Layout
from robustopt.batching.nodes import ROW
from robustopt.batching.ops.norms import track
from robustopt.learner import Change, Learner
from robustopt.learners.loop import begun, unscored
from robustopt.objectives import BatchObjective, Objective
from robustopt.tasks import Inputs, repeating


class Run(NamedTuple):
    """One independent run: its parameters and buffers, and each step's rates, by name."""

    tensors: dict[str, Tensor]
    rates: list[dict[str, Rate]]

    @classmethod
    def of(cls, tensors: dict[str, Tensor], rates: list[dict[str, Rate]]) -> "Run":
        """Make a run in which the frozen parameters that adapt have inner gradients too."""
        frozen = {name: tensors[name] for name in rates[0] if not tensors[name].requires_grad}
        return cls(tensors | {n: w.detach().requires_grad_() for n, w in frozen.items()}, rates)


class Feed:
    """The inputs of a pass, with what follows from them alone, computed at the first need."""

    def __init__(self, graph: Graph, values: Values, tracked: bool) -> None:
        self.graph, self._values, self._tracked = graph, values, tracked
        self._stages = [graph.fixed_after, graph.fixed_before]

    def values(self, attacked: bool) -> Values:
        while len(self._stages) > attacked:
            with torch.set_grad_enabled(self._tracked):
                self._stages.pop()(self._values)
        return self._values.copy()


class Altered(NamedTuple):
    feed: Feed
    change: Change


class StackedLearner(Learner):
    """Tasks do not interact, so the gradient of their summed loss holds each one's own.

    Args:
        layout: The model's graphs.
        runs: The priors. They share the tasks equally.
        found: For each graph, the tensors that it reads besides its arguments and the named ones.
        tasks: The number of tasks.
        order: How much of the adaptation the meta-gradient sees.

    Attributes:
        state: Each adapted parameter by name, in its form.
    """

    task_axes = 1

    def __init__(
        self,
        layout: Layout,
        runs: Sequence[Run],
        found: Mapping[Graph, Sequence[Tensor | None]],
        tasks: int,
        order: Order,
    ) -> None:
        self.layout, self.order = layout, order
        self._runs, self._found, self._tasks = runs, found, tasks
        self.state = {name: self._begin(name, self._stacked(name)) for name in layout.shapes}
        self._first = dict(self.state)
        self._rates = [self._factored(step) for step in zip(*(r.rates for r in runs), strict=True)]
        self._passes: list[tuple[Graph, list[Tensor]]] | None = None if LENDER.get() else []

    @property
    def weights(self) -> list[Tensor]:
        return [self._whole(name, weight) for name, weight in self.state.items()]

    @weights.setter
    def weights(self, weights: list[Tensor]) -> None:
        self.state = dict(zip(self.state, weights, strict=True))

    @property
    def prior(self) -> list[Tensor]:  # type: ignore[override]
        return [self._whole(name, weight) for name, weight in self._first.items()]

    def saved(self) -> Any:
        return dict(self.state)

    def restore(self, saved: Any) -> None:
        self.state = dict(saved)

    def unpacked(self) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], None]]:
        kinds = {n: type(w) if isinstance(w, Matrix) else None for n, w in self.state.items()}

        def take(weights: Sequence[Tensor]) -> None:
            pairs = zip(kinds.items(), weights, strict=True)
            self.state = {name: kind(w) if kind else w for (name, kind), w in pairs}

        pairs = zip(kinds.values(), self.state.values(), strict=True)
        return [for_each(w.dense(), self._tasks) if kind else w for kind, w in pairs], take

    def support(self, x: Inputs, mask: Tensor | None) -> Feed:
        """Return the support inputs in the form that this learner takes."""
        self._support = unscored(x), mask
        return self._feed(self.layout.support, x, mask, self.order is Order.SECOND)

    def query(self, x: Inputs, mask: Tensor | None, attacked: bool) -> Feed:
        """The same for the queries. Call it once, after adaptation."""
        assert self.layout.query is not None
        return self._feed(self.layout.query, x, mask, self.order is not Order.NONE)

    def __call__(self, x: Feed | Altered) -> Any:
        graph, values = self._run(x)
        return graph.result(values)

    def start(self, x: Inputs, y: Tensor) -> None:
        if self.layout.start is not None:
            (x, mask), tracked = self._support, self.order is not Order.NONE
            feed = self._feed(self.layout.start, (x, repeating(y, mask)), mask, tracked)
            values, copies = self(feed), {n: w for n, w in self.state.items() if torch.is_tensor(w)}
            self.state.update(zip(copies, begun(copies, values, self.order), strict=True))
            self._first = dict(self.state)

    def fit(self, x: Feed | Altered, objective: Objective, weight: float) -> None:
        layout, state, second_order = self.layout, self.state, self.order is Order.SECOND
        # Where all rates are one number, the gradients come out as the steps themselves.
        common, rates = at_step(self._rates, self.step)
        scale = -weight * common
        with torch.set_grad_enabled(second_order or layout.backward is None):
            graph, values = self._run(x, layout.backward is not None)
            grads = _grads(
                graph, layout.backward, values, objective, layout.wanted, second_order, scale
            )
        with torch.set_grad_enabled(self.order is not Order.NONE):
            for (name, rows, flips), grad in zip(layout.steps, grads, strict=True):
                if grad is None:
                    continue
                step = grad if name not in rates else rates[name] * grad
                if rows is None:
                    self._set(name, state[name] + step)
                    continue
                recurs = not (rows in graph.varying or (type(x) is Altered and rows in graph.moved))
                inputs = values[rows] if second_order or recurs else values[rows].detach()
                factors = (step, inputs, False) if flips else (inputs, step, recurs)
                state[name] = state[name].stepped(*factors)

    def adapt(self, loss: Tensor) -> None:
        grads = self.directions(loss, retain_graph=True)
        common, own = at_step(self._rates, self.step)
        rates = [own.get(name, common) for name in self.state]
        for name, weight in zip(self.state, descend(self.weights, grads, rates), strict=True):
            self._set(name, weight)

    def at_site(self, x: Feed) -> Tensor:
        graph = x.graph
        assert graph.site is not None
        values = self._with_weights(graph, x.values(True))
        if graph.site in graph.varying:
            with torch.set_grad_enabled(graph.differentiates):
                graph.before(values)
        return values[graph.site]

    def altered(self, x: Feed, change: Change) -> Altered:
        return Altered(x, change)

    def site_gradient(self, x: Feed, value: Tensor, objective: Objective) -> Tensor:
        backward, site = self.layout.attack_backwards[x.graph], x.graph.site
        assert site is not None
        if backward is not None and not torch.is_grad_enabled():
            graph, values = self._run(Altered(x, lambda _: value), keep_all=True)
            return _grads(graph, backward, values, objective, [site], False, 1.0, total=True)[0]
        with torch.enable_grad():
            graph, values = self._run(Altered(x, lambda _: value.detach().requires_grad_()))
            return _grads(graph, None, values, objective, [site], False, 1.0, total=True)[0]

    @contextmanager
    def scratch_buffers(self) -> Iterator[None]:
        passes, self._passes = self._passes, None
        try:
            yield
        finally:
            self._passes = passes

    def write_buffers(self) -> None:
        """Leave the buffers as a loop would, which takes one task after the other."""
        if not self._passes or self.order is Order.NONE:
            return
        each, seen = self._tasks // len(self._runs), defaultdict(list)
        counts: dict[str, int] = defaultdict(int)
        for graph, values in self._passes:
            for statistic, value in zip(graph.lowered.statistics, values, strict=True):
                entry = statistic.correction * value.detach(), statistic.momentum
                seen[graph.names[statistic.buffer]].append(entry)
            for buffer, amount in graph.trace.counters:
                counts[graph.names[buffer]] += amount * each
        for index, run in enumerate(self._runs):
            for name, entries in seen.items():
                moments, momenta = zip(*entries, strict=True)
                rows = torch.cat(moments, 1)[index * each : (index + 1) * each]
                track(run.tensors[name], rows.flatten(0, 1), momenta * each)
            for name, count in counts.items():
                run.tensors[name].add_(count)

    def _feed(self, graph: Graph, x: Inputs, mask: Tensor | None, tracked: bool) -> Feed:
        arguments = [t.detach() if t.requires_grad and not tracked else t for t in tensors(x)]
        found = [
            tensor if name is None else None if name in self.state else self._shared(name)
            for name, tensor in zip(graph.found, self._found[graph], strict=True)
        ]
        return Feed(graph, graph.opened(arguments, found, self._tasks, mask), tracked)

    def _run(self, x: Feed | Altered, keep_all: bool = False) -> tuple[Graph, Values]:
        feed, change = x if isinstance(x, Altered) else (x, None)
        graph = feed.graph
        if graph.differentiates and not torch.is_grad_enabled():
            with torch.enable_grad():
                return self._run(x, keep_all)
        values = self._with_weights(graph, feed.values(change is not None))
        if change is None:
            graph.rest(values, keep_all)
        else:
            assert graph.site is not None
            if graph.before.nodes:
                graph.before(values, keep_all)
            values[graph.site] = change(values[graph.site])
            graph.after(values, keep_all)
        if graph.writes and self._passes is not None:
            self._passes.append((graph, [values[s.value] for s in graph.lowered.statistics]))
        return graph, values

    def _with_weights(self, graph: Graph, values: Values) -> Values:
        for name, number in graph.weights.items():
            values[number] = self.state[name]
        return values

    def _set(self, name: str, weight: Tensor) -> None:
        self.state[name] = weight.detach().requires_grad_() if self.order is Order.NONE else weight

    def _stacked(self, name: str) -> Tensor:
        """Return a tensor of the one run as it is, or that of every run along a first axis."""
        each = [run.tensors[name] for run in self._runs]
        return each[0] if len(each) == 1 else torch.stack(each)

    def _spread(self, stacked: Tensor) -> Tensor:
        if len(self._runs) == 1:
            return stacked.expand(self._tasks, *stacked.shape)
        return stacked.repeat_interleave(self._tasks // len(self._runs), 0)

    def _shared(self, name: str) -> Tensor:
        stacked = self._stacked(name)
        return self._spread(stacked) if self.layout.has_runs else stacked

    def _begin(self, name: str, prior: Tensor) -> Any:
        form, tracked = self.layout.forms[name], self.order is not Order.NONE
        prior = prior if tracked else prior.detach()
        if isinstance(form, Form):
            base, small = form.packed(prior), self.layout.shapes[name].numel() < SMALLEST
            return (
                Small(for_each(base, self._tasks))
                if small and form.kind is Matrix
                else form.kind(base)
            )
        copies = self._spread(prior)[:, None] if form == ROW else self._spread(prior)
        return copies if tracked else copies.requires_grad_()

    def _whole(self, name: str, weight: Any) -> Tensor:
        """Return a parameter as ``[tasks, *shape]``."""
        form = self.layout.forms[name]
        if isinstance(weight, Matrix):
            return form.unpacked(for_each(weight.dense(), self._tasks), self.layout.shapes[name])
        return weight[:, 0] if form == ROW else weight

    def _factored(self, runs: Sequence[dict[str, Rate]]) -> tuple[Any, dict[str, Rate]]:
        """Return a step's rates as one number, or else as 1 and each parameter's own."""
        rates = [rate for run in runs for rate in run.values()]
        if len(set(rates)) == 1 and not isinstance(rates[0], Tensor):
            return rates[0], {}
        return 1.0, {name: self._rate(name, [run[name] for run in runs]) for name in self.state}

    def _rate(self, name: str, each: list[Rate]) -> Rate:
        first, *others = each
        if not isinstance(first, Tensor) and all(
            first == r and type(r) is type(first) for r in others
        ):
            return first
        like = self._runs[0].tensors[name]
        rates = [torch.as_tensor(rate, dtype=like.dtype, device=like.device) for rate in each]
        rank = len(self.layout.shapes[name]) if self.layout.forms[name] is None else 2
        rates = [
            r.reshape(*[1] * rank) if r.numel() == 1 and rank else r.expand_as(like) for r in rates
        ]
        return self._spread(torch.stack(rates) if others else rates[0])


def _grads(
    graph: Graph,
    backward: Backward | None,
    values: Values,
    objective: Objective,
    wanted: list[int],
    tracked: bool,
    scale: float,
    total: bool = False,
) -> Sequence[Any]:
    """Differentiate the objective with respect to some values of a pass."""
    assert isinstance(objective, BatchObjective)
    outputs = graph.result(values)
    if isinstance(outputs, Tensor):
        grad = objective.gradient(
            outputs if tracked or backward else outputs.detach(), scale, total
        )
        if backward is not None:
            return backward(values, grad, wanted)
    else:
        outputs, grad = scale * (objective.total(outputs) if total else objective(outputs)), None
    at = [values[number] for number in wanted]
    return torch.autograd.grad(outputs, at, grad, True, tracked, allow_unused=True)
