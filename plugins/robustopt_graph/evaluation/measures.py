"""Measures that need to know the graph behind a task."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from heapq import nsmallest
from typing import Any

import numpy as np
import torch
from torch import Tensor

import robustopt as ro
from robustopt_graph.backbones.prepared import Prepared
from robustopt_graph.backbones.propagated import Propagated
from robustopt_graph.evaluation.attacks import Attacker, Attacks, flipped
from robustopt_graph.evaluation.default import Inputs, Predictor
from robustopt_io import Graph

_DEGREES = 0, 2, 4, 8, 16
_FARTHEST = 6
_FINALISTS = 3
"""All experts meet only this many attacks: those that do the class means most harm."""


@dataclass(frozen=True)
class _OnNodes:
    """Accuracy on other inputs than the backbone's own, or on some of the queries."""

    inputs: Callable[[ro.AdversarialAdapter, ro.Tasks], Any]
    counted: Callable[[ro.Tasks], np.ndarray] | None = None
    takes_indices = True

    def __call__(self, adapter: ro.AdversarialAdapter, tasks: ro.Tasks) -> Tensor:
        right = rightness(adapter, tasks, self.inputs(adapter, tasks))
        if self.counted is not None:
            right[torch.from_numpy(~self.counted(tasks))] = torch.nan
        return right.nanmean(1)


@dataclass(frozen=True)
class _Worst:
    """Accuracy under whichever attack does the batch of tasks most harm."""

    attacks: Callable[[ro.AdversarialAdapter, ro.Tasks], Attacks]
    takes_indices = True

    def __call__(self, adapter: ro.AdversarialAdapter, tasks: ro.Tasks) -> Tensor:
        def by_class_means(inputs: Any) -> float:
            views = inputs.views if isinstance(inputs, Inputs) else inputs
            return rightness(adapter, tasks, views).mean().item()

        every = (inputs for _, inputs in self.attacks(adapter, tasks))
        found = (rightness(adapter, tasks, x) for x in nsmallest(_FINALISTS, every, by_class_means))
        return min(found, key=lambda right: right.mean().item()).mean(1)


def rightness(adapter: ro.AdversarialAdapter, tasks: ro.Tasks, inputs: Any) -> Tensor:
    """Return 100 for each query that is labelled correctly from these inputs, and otherwise 0."""
    if isinstance(inputs, Inputs):
        return 100.0 * (Predictor(adapter, inputs).predict(tasks).argmax(-1) == tasks.query_y)
    device = next(adapter.parameters()).device
    outputs = adapter.predict(tasks.map_inputs(lambda nodes: inputs[nodes]).to(device))
    return 100.0 * (outputs.argmax(-1).cpu() == tasks.query_y)


def graph_measures(graph: Graph, prepared: Prepared, seed: int) -> dict[str, ro.Measure]:
    """Return curves of accuracy under attacks on the graph, and by degree and by distance."""
    backbone, found = prepared.backbone, dict[str, ro.Measure]()

    @cache
    def after_flips(share: float) -> Any:
        return Prepared.of(backbone, flipped(graph, share, seed), seed).inputs

    for share in 0.1, 0.25, 0.5:
        found[f"random flips={share}"] = _OnNodes(lambda *_, share=share: after_flips(share))
    if isinstance(backbone, Propagated) and graph.features is not None:
        attacker = Attacker(backbone, graph)
        for radius in 0.02, 0.04:
            found[f"raw features={radius}"] = _Worst(partial(attacker.features, radius=radius))

    def of_degree(low: int, tasks: ro.Tasks) -> np.ndarray:
        degree = graph.degree[tasks.query_x.numpy()]
        return np.take(_DEGREES, np.digitize(degree, _DEGREES) - 1) == low

    def at_distance(hops: int, tasks: ro.Tasks) -> np.ndarray:
        pairs = zip(tasks.support_x.numpy(), tasks.query_x.numpy(), strict=True)
        most = min(hops + 1, _FARTHEST)
        return np.stack([graph.distances(nodes, most)[others] == hops for nodes, others in pairs])

    among = partial(_OnNodes, lambda *_: prepared.inputs)
    found |= {f"by degree={low}": among(partial(of_degree, low)) for low in _DEGREES}
    return found | {f"by distance={n}": among(partial(at_distance, n)) for n in (1, 2, 3, 4, 5, 6)}


def edge_measures(graph: Graph, backbone: ro.Backbone) -> dict[str, ro.Measure]:
    """Return the accuracy under adversarial edge flips."""
    if not isinstance(backbone, Propagated):
        raise ValueError("The attack on edges needs the backbone hop-mix, smoothed or sgc.")
    attack = partial(Attacker(backbone, graph).edges, share=0.05)
    return {"adversarial flips=0.05": _Worst(attack)}
