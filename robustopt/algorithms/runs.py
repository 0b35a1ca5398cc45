"""Independent training runs that share one batch."""

from collections.abc import Iterable
from typing import Any

from torch import nn


class Runs(nn.ModuleList):
    """Learners of one architecture, one for each class split or seed, trained side by side.

    An `AdversarialAdapter` around them takes a batch with equally many tasks for each run, run
    after run, and gives every run the mean meta-gradient of its own tasks. The learners may
    differ in their parameters and buffers, and in nothing else.
    """

    def __init__(self, learners: Iterable[nn.Module]) -> None:
        super().__init__(learners)
        shapes = [[(name, p.shape) for name, p in run.named_parameters()] for run in self]
        if not shapes or any(shape != shapes[0] for shape in shapes):
            raise ValueError("Runs needs one or more learners with parameters of the same shapes.")

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return one optimizer group a run, for ``SharpnessMetaOptimizer(per_group=True)``."""
        return [{"params": list(run.parameters())} for run in self]
