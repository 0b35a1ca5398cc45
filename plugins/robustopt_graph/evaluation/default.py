"""The whole default model, in the form that comparisons and attacks take."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

import robustopt as ro
from robustopt_graph.backbones.hop_mix import HopMix, Views
from robustopt_graph.defence import Defence
from robustopt_graph.fewshot.classifier import Classifier
from robustopt_graph.fewshot.pool import shipped
from robustopt_graph.fewshot.spaces import Spaces, prepare
from robustopt_io import Graph, as_graph

_SHIFTS = WeakKeyDictionary[ro.AdversarialAdapter, dict[frozenset[Any], Tensor | None]]()
"""Clean accuracy is measured first, so an attack meets the shift learned on the clean graph."""


@dataclass(frozen=True)
class Inputs:
    """What the default model makes of a graph. Meta-training indexes it, and gets the views.

    Many measures ask the same tasks, so ``answers`` keeps each adapter's.
    """

    graph: Graph
    views: Tensor
    spaces: Spaces
    pool: Mapping[str, Any]
    answers: WeakKeyDictionary[Any, dict[Any, Tensor]] = field(default_factory=WeakKeyDictionary)

    def __getitem__(self, nodes: Tensor) -> Tensor:
        return self.views[nodes]


class Default(HopMix):
    """`HopMix`, with the inputs of all the other experts.

    Attributes:
        pool: The pool's prior; by default, the one that is shipped.
    """

    pool: dict[str, Any] | None = None

    def prepare(self, data: Any) -> Any:
        return self.encoded(Defence.of(self.defence), as_graph(data))

    def encoded(self, encoder: Any, graph: Graph) -> Inputs:
        assert isinstance(encoder, Views | Defence)
        return Inputs(graph, *prepare(graph, encoder), self.pool or shipped())


class Predictor:
    """Stands in for an adapter: it pools the experts, on the views that the adapter mixes."""

    def __init__(
        self, adapter: ro.AdversarialAdapter, inputs: Inputs, transductive: bool = False
    ) -> None:
        prior, self._answers = adapter.learner.state_dict(), inputs.answers.setdefault(adapter, {})
        self._adapter, self._transductive, self.loss = adapter, transductive, adapter.loss
        self._model = Classifier(
            inputs.graph, inputs.views, prior, lambda: inputs.spaces, inputs.pool
        )

    def predict(self, tasks: ro.Tasks) -> Tensor:
        """Return ``[tasks, queries, ways]`` for tasks that hold node numbers."""
        parts = [each.cpu().numpy() for each in (tasks.support_x, tasks.support_y, tasks.query_x)]
        key = self._transductive, *(part.tobytes() for part in parts)
        if key not in self._answers:
            self._answers[key] = self._predicted(parts)
        return self._answers[key]

    def _predicted(self, parts: list[np.ndarray]) -> Tensor:
        graph, shifts = self._model.graph, _SHIFTS.setdefault(self._adapter, {})
        tested = frozenset(graph.labels[parts[0].ravel()])
        if tested not in shifts:
            shifts[tested] = replace(self._model, graph=graph.without(tested)).rehearsed(0).shift
        model = replace(self._model, shift=shifts[tested])
        run = partial(model.probabilities, transductive=self._transductive)
        return torch.stack([run(*task) for task in zip(*parts, strict=True)])


@dataclass(frozen=True)
class Pooled:
    """Takes a measure that needs only predictions of the whole model, not of its class means."""

    measure: Any
    inputs: Inputs
    transductive: bool = False
    takes_indices = True

    def __call__(self, adapter: ro.AdversarialAdapter, tasks: ro.Tasks) -> Any:
        return self.measure(Predictor(adapter, self.inputs, self.transductive), tasks)
