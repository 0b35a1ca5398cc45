"""The regression model F, from the mean of a node's surroundings to its vector."""

from typing import Any

from pydantic import PositiveInt
from torch import nn

import robustopt as ro


class TailRegressor(ro.Settings):
    """A backbone: a perceptron with one hidden layer, as wide at both ends as the embeddings.

    Attributes:
        hidden: Units of the hidden layer.
    """

    hidden: PositiveInt = 1024

    def prepare(self, data: Any) -> None:
        """Link dropout draws the inputs afresh for each task, so the sampler supplies them."""

    def build(self, inputs: None, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Linear(outputs, self.hidden), nn.ReLU(), nn.Linear(self.hidden, outputs)
        )
