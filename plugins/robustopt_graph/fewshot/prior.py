"""How the default model's prior is meta-trained on a graph's known classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

import robustopt as ro
from robustopt_graph.episodes import Episodes
from robustopt_graph.graph import Graph
from robustopt_graph.prototypes import ProtoMAML, soft_error

_FEWEST = 6
"""A class with fewer labelled nodes takes no part in meta-training."""


def _soft_accuracy(adapter: ro.AdversarialAdapter, tasks: ro.Tasks) -> Tensor:
    return 100 * (1 - torch.vmap(soft_error)(adapter.predict(tasks), tasks.query_y))


METHOD = ro.Method(
    learner=ProtoMAML,
    adaptation={"adversary": ro.Wasserstein(steps=1, step_size=0.5, limit=0.1)},
    sharpness={"radius": 0.05, "probability": 0.1},
    training=ro.Training(steps=40, tasks=16, lr=0.04, validate_every=10, validation_tasks=200),
)


def base_split(graph: Graph, classes: Sequence[Any], test: ro.Source | None, ways: int) -> ro.Split | None:
    sizes = np.bincount(graph.y[graph.y >= 0], minlength=len(graph.classes))
    usable = [label for label in classes if sizes[graph.classes.get_loc(label)] >= _FEWEST]
    import os
    held = int(os.environ.get("HELD", 0))
    ep = Episodes(ways=ways, shots=int(os.environ.get("SHOTS", 2)), queries=5)
    train = ep.source(graph, usable[held * ways :])
    return ro.Split(train=train, validation=ep.source(graph, usable[: ways]) if held else train, test=test, outputs=ways, loss=soft_error)
