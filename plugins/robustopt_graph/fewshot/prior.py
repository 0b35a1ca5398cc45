"""How the mixer of the views is meta-trained on a graph's known classes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

import robustopt as ro
from robustopt_graph.backbones.hop_mix import HopMix
from robustopt_graph.backbones.prepared import Prepared
from robustopt_graph.episodes import Episodes
from robustopt_graph.prototypes import ProtoMAML, soft_error
from robustopt_io import Graph

_SHOTS, _QUERIES = 2, 4
FEWEST = _SHOTS + _QUERIES
"""A class with fewer labelled nodes takes no part in meta-training."""
_MOST_WAYS = 5


def _soft_accuracy(adapter: ro.AdversarialAdapter, tasks: ro.Tasks) -> Tensor:
    return 100 * (1 - torch.vmap(soft_error)(adapter.predict(tasks), tasks.query_y))


METHOD = ro.Method(
    learner=ProtoMAML,
    adaptation={
        "adversary": ro.Wasserstein(steps=1, step_size=0.5, limit=0.1),
        "query_adversary": None,
    },
    sharpness={"radius": 0.05, "probability": 0.1, "direction": "first-order", "average": False},
    training=ro.Training(steps=40, tasks=16, lr=0.08, validate_every=20, validation_tasks=200),
    selection=_soft_accuracy,
)


@dataclass(frozen=True)
class AllKnownClasses:
    """Tests as ``episodes`` does, and trains on every class that it does not test on.

    Eleven numbers hardly overfit, so classes set aside for validation would only be missed.
    """

    episodes: Episodes

    def splits(self, graph: Graph, rng: Generator) -> list[ro.Split]:
        return [
            replace(
                _split(graph, train + validation, self.episodes.ways),
                test=self.episodes.source(graph, test),
            )
            for train, validation, test in self.episodes.class_splits(graph, rng)
        ]


class _AllClasses:
    def splits(self, graph: Graph, rng: Generator) -> list[ro.Split]:
        classes = classes_with(graph, FEWEST)
        return [_split(graph, classes, min(len(classes), _MOST_WAYS))]


def train_prior(graph: Graph, views: Tensor, seed: int) -> dict[str, Tensor]:
    """Return the prior's weights. Without two classes to learn from, they stay as they start."""
    if len(classes_with(graph, FEWEST)) < 2:
        learner: nn.Module = METHOD.learner(HopMix().build(views, 2)).to(views.device)
    else:
        parts = Prepared(HopMix(), views), _AllClasses(), {"prior": METHOD}
        with _one_thread(), torch.inference_mode(False):
            report = ro.compare(
                graph, *parts, episodes=1, seed=seed, device=views.device, progress=False
            )
        (learner,) = report.learners["prior"]
    return {name: value for name, value in learner.state_dict().items() if name != "module.head"}


def classes_with(graph: Graph, nodes: int) -> list[Any]:
    """Return the classes that have at least this many labelled nodes."""
    sizes = np.bincount(graph.y[graph.y >= 0], minlength=len(graph.classes))
    return graph.classes[sizes >= nodes].tolist()


def _split(graph: Graph, classes: Sequence[Any], ways: int) -> ro.Split:
    source = Episodes(ways=ways, shots=_SHOTS, queries=_QUERIES).source(graph, classes)
    return ro.Split(train=source, validation=source, test=source, outputs=ways, loss=soft_error)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Tensors this small gain nothing from threads, which on a busy machine wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
