"""A method: a learner, the two wrappers' settings and a training schedule."""

from collections.abc import Callable
from typing import Any

from robustopt.experiments.measures import Measure
from robustopt.experiments.training import Training
from robustopt.extension.settings import Settings


class Method(Settings):
    """One row of a comparison.

    Attributes:
        learner: Wraps a fresh model in a meta-learner.
        adaptation: Keywords for `AdversarialAdapter`.
        sharpness: Keywords for `SharpnessMetaOptimizer`.
        training: The schedule.
        selection: The validation measure that chooses the step to keep; higher is better. By
            default it is accuracy, or the negated loss if targets are real numbers.
    """

    learner: Callable[..., Any]
    adaptation: dict[str, Any] = {}  # noqa: RUF012
    sharpness: dict[str, Any] = {}  # noqa: RUF012
    training: Training = Training()
    selection: Measure | None = None

    def ablations(self, plain: str = "plain") -> dict[str, "Method"]:
        """Return this method as ``robust``, after the four rows that leave parts of it out.

        An adversarial step makes two updates, so the rows without one take twice the steps.

        Args:
            plain: The name of the row with neither wrapper.
        """
        updates = 1 if self.adaptation.get("adversary", "default") is None else 2
        clean: dict[str, Any] = {**self.adaptation, "adversary": None, "query_adversary": None}
        clean["steps"] = updates * self.adaptation.get("steps", 1)
        if clean.get("test_steps") is not None:
            clean["test_steps"] *= updates
        if clean.get("step_weights") is not None:
            clean["step_weights"] = [
                w for last in clean["step_weights"] for w in [0, last][-updates:]
            ]
        neither = self.replace(adaptation=clean, sharpness={"probability": 0.0, "average": False})
        return {
            "untrained": neither.replace(training=self.training.replace(steps=0)),
            plain: neither,
            "adversarial": neither.replace(adaptation=self.adaptation),
            "sharpness": neither.replace(sharpness=self.sharpness),
            "robust": self,
        }
