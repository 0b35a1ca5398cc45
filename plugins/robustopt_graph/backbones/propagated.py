"""What the backbones that propagate once, before training, have in common."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import robustopt as ro
from robustopt_graph.limits import require_memory
from robustopt_graph.propagation import Step, as_tensor, step_of
from robustopt_graph.reduction import features_of
from robustopt_io import Graph, Matrix, as_graph

Encoder = Callable[[Tensor, Step], Tensor]
"""``encoder(features, step)`` gives every node's input. Attacks differentiate through it."""


class Propagated(ro.Settings):
    """A backbone whose inputs are a differentiable function of the features and the edges."""

    def prepare(self, data: Any) -> Tensor:
        graph = as_graph(data)
        require_memory(type(self).__name__, self.floats(graph))
        x, step = features_of(graph), step_of(graph)
        with torch.no_grad():
            return self.encoder(graph, x, step)(as_tensor(x), step)

    def encoded(self, encoder: Encoder, graph: Graph) -> Any:
        """Return what `prepare` would, under an encoder that was fitted to other features."""
        return encoder(as_tensor(features_of(graph)), step_of(graph))

    @abstractmethod
    def floats(self, graph: Graph) -> int:
        """Estimate how many numbers `prepare` holds at once."""

    @abstractmethod
    def encoder(self, graph: Graph, x: Matrix, step: Step) -> Encoder:
        """Fit whatever the encoder needs to the graph's features ``x`` and its edges."""

    @abstractmethod
    def build(self, inputs: Tensor, outputs: int) -> nn.Module: ...
