"""A backbone that has seen its graph already."""

from dataclasses import dataclass
from typing import Any

from torch import nn

import robustopt as ro


@dataclass(frozen=True)
class Prepared:
    """Lets several experiments share the inputs that a backbone has made of one graph."""

    backbone: ro.Backbone
    inputs: Any

    @classmethod
    def of(cls, backbone: ro.Backbone, data: Any, seed: int) -> "Prepared":
        with ro.seeded(seed):
            return cls(backbone, backbone.prepare(data))

    def prepare(self, data: Any) -> Any:
        return self.inputs

    def build(self, inputs: Any, outputs: int) -> nn.Module:
        return self.backbone.build(inputs, outputs)
