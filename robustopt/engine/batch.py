"""Adapts to a batch of tasks on the stacked or the span learner."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from robustopt.algorithms.descent import Descent, Order
from robustopt.learners.chain import Chain, Linear
from robustopt.learners.choice import Kind, is_dense
from robustopt.learners.dense import DenseLearner
from robustopt.learners.factored import FactoredLearner, worth_factoring
from robustopt.learners.span import Span
from robustopt.learners.stacked import StackedLearner
from robustopt.tasks import Inputs, Tasks


class Batch:
    """A batched learner, with the tasks' inputs in the form that it takes.

    Args:
        runs: One descent for each independent run.
        chain: The layers of their model.
        tasks: The batch.
        kind: ``"stacked"`` or ``"span"``.
        order: How much of the adaptation the meta-gradient may see.
        attacked: Whether an adversary will act on the support set or the queries.
        updates: The number of inner updates, or None if the adapted weights will be read.
    """

    def __init__(
        self,
        runs: Sequence[Descent],
        chain: Chain,
        tasks: Tasks,
        kind: Kind,
        order: Order,
        attacked: bool,
        updates: int | None,
    ) -> None:
        self.module = runs[0].module
        self._tasks = tasks
        self._span = None
        self.support = _without_padding(tasks.support_x, tasks.support_mask)
        if kind == "span":
            assert isinstance(chain.layers[0], Linear)
            weights = [run.module.get_parameter(chain.layers[0].weight) for run in runs]
            wide = [weight.detach() if order is Order.NONE else weight for weight in weights]
            self._span = Span(wide, self.support, attacked)
            self.support = self._span.support
        build: Callable[..., StackedLearner] = StackedLearner
        if is_dense(runs, chain, self.support):
            build = DenseLearner
            if updates is not None:
                layers, rank = chain.layers[kind == "span" :], updates * self.support.shape[1]
                if factored := worth_factoring(runs[0].module, layers, rank):
                    build = partial(FactoredLearner, factored=factored)
        self.learner = build(
            runs,
            chain,
            len(tasks),
            min(order, Order.FIRST) if runs[0].first_order else order,
            None if self._span is None else self._span.weight,
        )

    def query(self, attacked: bool) -> Inputs:
        """Return the queries. Call it once, after adaptation."""
        x = _without_padding(self._tasks.query_x, self._tasks.query_mask)
        return x if self._span is None else self._span.admit(self.learner, x, attacked)


def _without_padding(x: Inputs, mask: Tensor | None) -> Inputs:
    """Zero the padding, so that it sets no scale and spreads no NaN."""
    return x if mask is None else x.where(mask[..., None], 0)
