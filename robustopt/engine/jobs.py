"""What the engine is asked to compute, and the plan that it makes for that."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from robustopt.adversaries import Adversary
from robustopt.algorithms.descent import Descent, Order
from robustopt.batching.graph import Graph
from robustopt.batching.layout import Layout
from robustopt.batching.losses import Criterion
from robustopt.learners.stacked import Run
from robustopt.objectives import Loss
from robustopt.rule import Rule
from robustopt.tasks import Tasks

Kind = Literal["loop", "stacked", "span", "joined"]


@dataclass(frozen=True)
class Path:
    """The learner that a batch takes, and why it takes no faster one."""

    kind: Kind
    reason: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason}"


class Job(NamedTuple):
    """What to compute after adaptation.

    Attributes:
        order: How much of the adaptation the meta-gradient sees.
        outputs: Return the outputs on the queries, instead of the summed meta-loss.
        attack: Shifts the queries before those outputs are taken.
        loss: What counts on the queries, in place of the learner's own meta-objective.
        both: Return the outputs beside the meta-loss.
        each: Each task's own loss is needed, and not only their sum.
    """

    order: Order
    outputs: bool = False
    attack: Adversary | None = None
    loss: Loss | None = None
    both: bool = False
    each: bool = False

    @property
    def is_training(self) -> bool:
        return not self.outputs and self.loss is None

    def on_queries(self, rule: Rule, objective: Any) -> Adversary | None:
        """Return what attacks the queries. A meta-objective of a learner's own reads none."""
        if not self.is_training:
            return self.attack
        return None if objective else rule.query_adversary


@dataclass(frozen=True)
class Plan:
    """How to run some tasks. The loop needs only the first three fields.

    Attributes:
        path: The learner.
        tasks: The tasks.
        places: Where they stand in the batch, if they are only a part of it.
        layout: The model's graphs.
        order: How much of the adaptation the meta-gradient sees.
        updates: The number of inner updates.
        criteria: The loss on the support set, and that on the queries if it is needed.
        runs: The priors.
        found: The other tensors that each graph and criterion reads.
        descent: The inner update of the first run.
    """

    path: Path
    tasks: Tasks
    places: Tensor | None = None
    layout: Layout | None = None
    order: Order = Order.NONE
    updates: int = 0
    criteria: Sequence[Criterion] = ()
    runs: Sequence[Run] = ()
    found: dict[Any, Any] = field(default_factory=dict)
    descent: Descent | None = None

    @property
    def graphs(self) -> list[Graph]:
        losses = [criterion.graph for criterion in self.criteria if criterion.graph]
        return [*(self.layout.graphs if self.layout else ()), *losses]
