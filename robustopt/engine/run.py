"""Runs the adaptation rule over a batch, on the fastest learner that is exact for it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from robustopt.adversaries import Adversary
from robustopt.algorithms.descent import Order
from robustopt.engine.batch import Batch
from robustopt.engine.chunking import chunks, default_budget, task_megabytes
from robustopt.engine.task_learner import TaskLearner
from robustopt.engine.wrapped import Wrapped
from robustopt.learners.choice import Kind, Path, choose, is_heavy, read_chain
from robustopt.objectives import Loss, Objective, bind
from robustopt.rule import Rule
from robustopt.tasks import Tasks

AnyTasks = Tasks | Sequence[Sequence[Any]]
"""A batch, or a list of ``(support_x, support_y, query_x, query_y)`` of any shapes."""


class Job(NamedTuple):
    """What to compute after adaptation.

    Attributes:
        order: How much of the adaptation the meta-gradient sees.
        outputs: Return the outputs on the queries, instead of the summed meta-loss.
        attack: Shifts the queries before those outputs are taken.
        loss: What counts on the queries, in place of the learner's own meta-objective.
    """

    order: Order
    outputs: bool = False
    attack: Adversary | None = None
    loss: Loss | None = None

    @property
    def is_training(self) -> bool:
        return not self.outputs and self.loss is None


class Engine:
    """The state behind an `AdversarialAdapter`."""

    def __init__(
        self, runs: list[Wrapped], loss: Loss, rule: Rule, path: Kind | None, memory: float | None
    ) -> None:
        self.runs = runs
        self.loss = loss
        self.rule = rule
        self._forced = path
        self._memory = memory
        self._chunk_sizes: dict[Hashable, int] = {}
        self._vmap_failure: str | None = None

    def results(self, tasks: AnyTasks, job: Job) -> Iterator[Tensor]:
        """Yield the job's result for each group of tasks, in the order of the tasks."""
        if not len(tasks) or len(tasks) % len(self.runs):
            raise ValueError(f"{len(tasks)} tasks cannot be shared among {len(self.runs)} run(s).")
        path, batched = self.plan(tasks, job)
        if batched is None:
            yield from self._loop(tasks, job)
            return
        try:
            first = next(batched)
        except (RuntimeError, ValueError, TypeError) as error:
            if self._forced:
                raise
            failure = str(error).strip().split("\n")[0]
        else:
            yield first
            yield from batched
            return
        # Whether a model works under vmap shows only in trying. A mistake of the user's fails
        # again here, with the shapes of one task, and is then not held against the model.
        yield from self._loop(tasks, job)
        self._vmap_failure = f"the {path.kind} learner failed: {failure}"

    def plan(self, tasks: AnyTasks, job: Job) -> tuple[Path, Iterator[Tensor] | None]:
        """Choose the learner, and return with it the batched results to come, if it has any."""
        for run in self.runs:
            if run.is_lazy:
                run.materialise(next(iter(tasks))[0])
        if reason := self._why_loop(tasks):
            return self._granted(Path("loop", reason)), None
        assert isinstance(tasks, Tasks)
        rule, descents = self.rule, [run.describe() for run in self.runs]
        adversaries = [a for a in (rule.adversary, self._query_attack(job)) if a is not None]
        chain = read_chain(descents[0], tasks)
        path = self._granted(choose(descents, chain, tasks, adversaries))
        updates = None if rule.reads_weights or self.runs[0].objective else rule.updates
        free = path.kind == "stacked" and not self._forced
        if free and is_heavy(descents[0], chain, tasks, updates):
            path = Path("loop", "each task is large enough to keep the CPU busy")
        if path.kind == "loop":
            return path, None

        def batch(runs: slice, part: Tasks) -> Batch:
            attacked = bool(adversaries)
            return Batch(descents[runs], chain, part, path.kind, job.order, attacked, updates)

        def probe() -> float:
            with torch.random.fork_rng(), self.runs[0].kernels():
                one = tasks[:1]
                return task_megabytes(batch(slice(1), one), one, rule.updates, job.order)

        def batched() -> Iterator[Tensor]:
            most = self._chunk_size(tasks, (path.kind, job.order), probe)
            for runs, part in chunks(len(self.runs), tasks, most):
                yield self._adapted(batch(runs, part), part, job)

        return path, batched()

    def _adapted(self, batch: Batch, tasks: Tasks, job: Job) -> Tensor:
        learner, objective, rule = batch.learner, self.runs[0].objective, self.rule
        with self.runs[0].kernels():
            rule.adapt(learner, batch.support, bind(self.loss, tasks.support_y, tasks.support_mask))
            if objective is not None and job.is_training:
                return objective(learner.prior, learner.weights)
            query = bind(job.loss or self.loss, tasks.query_y, tasks.query_mask)
            x = batch.query(self._query_attack(job) is not None)
            if job.outputs:
                outputs, mask = self._outputs(learner, x, query, job), tasks.query_mask
                return outputs if mask is None else _placed(outputs[mask], mask)
            return rule.query_loss(learner, x, query) if job.is_training else query(learner(x))

    def _chunk_size(self, tasks: Tasks, how: Hashable, probe: Callable[[], float]) -> int:
        if len(tasks) == 1:
            return 1
        inputs = tasks.support_x, tasks.query_x, tasks.support_y, tasks.query_y
        leaves = inputs if isinstance(inputs[0], Tensor) else tree_leaves(inputs)
        key = how, *(leaf.shape[1:] for leaf in leaves if isinstance(leaf, Tensor))
        if key not in self._chunk_sizes:
            budget = self._memory or default_budget(tasks.support_y.device)
            self._chunk_sizes[key] = max(1, int(budget / (probe() + 1e-6)))
        return self._chunk_sizes[key]

    def _query_attack(self, job: Job) -> Adversary | None:
        return self.rule.query_adversary if job.is_training else job.attack

    def _loop(self, tasks: AnyTasks, job: Job) -> Iterator[Tensor]:
        each = len(tasks) // len(self.runs)
        for index, (support_x, support_y, x, y) in enumerate(tasks):
            copy = TaskLearner(self.runs[index // each], self.rule, self.loss, job.order)
            copy.adapt_to(support_x, support_y)
            if job.outputs:
                objective = Objective(job.loss or self.loss, y)
                outputs = self._outputs(copy.opened(x), x, objective, job)
                mask = getattr(tasks, "query_mask", None)
                yield outputs[None] if mask is None else _placed(outputs, mask[index, None])
            elif job.loss is not None:
                yield Objective(job.loss, y)(copy.opened(x)(x))
            else:
                yield copy.meta_loss(x, y)

    def _outputs(self, learner: Any, x: Any, objective: Objective, job: Job) -> Tensor:
        if job.attack is None:
            return learner(x).detach()
        with self.rule.site.attacked(job.attack, learner, x, objective) as attacked:
            return learner(attacked).detach()

    def _why_loop(self, tasks: AnyTasks) -> str | None:
        if self._forced == "loop":
            return "it was asked for"
        if not isinstance(tasks, Tasks):
            return "the tasks come as a list"
        for run in self.runs:
            if run.describe is None:
                return f"no plugin describes the inner update of {type(run.learner).__name__}"
        if self.rule.site.layer is not None:
            return "the attack is at a layer"
        return self._vmap_failure

    def _granted(self, fastest: Path) -> Path:
        if self._forced in (None, fastest.kind):
            return fastest
        if (self._forced, fastest.kind) == ("stacked", "span"):
            return Path("stacked", "it was asked for")
        raise ValueError(f"path={self._forced!r} is not possible here: {fastest.reason}.")


def _placed(outputs: Tensor, mask: Tensor) -> Tensor:
    """Put the real samples' outputs where the mask has them, among zeros."""
    return outputs.new_zeros(*mask.shape, *outputs.shape[1:]).index_put_((mask,), outputs)
