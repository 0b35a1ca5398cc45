"""Tasks that a graph supplies by itself, without any label."""

from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from numpy.random import Generator
from pydantic import Field, NonNegativeInt, PositiveInt

import robustopt as ro
from robustopt_graph.episodes import Episodes
from robustopt_io import Graph, as_graph


class WalkEpisodes(Episodes):
    """Trains on episodes whose "classes" are random nodes, and tests as `Episodes` does.

    A class's first example is its node, and its other examples and its queries are where random
    walks from there end. There are as many classes as linked nodes, so a prior cannot overfit
    them. Walks visit any node's features, as propagation does, but read no label.

    Attributes:
        length: A walk takes between half this many steps and this many.
        labelled: The share of training tasks that come from the training classes instead.
        walks: Queries for each class of a training task.
        validation_classes: By default there are none. Then, without labelled tasks, no split's
            training differs from another's, and one model serves them all.
    """

    length: PositiveInt = 8
    labelled: Annotated[float, Field(ge=0, le=1)] = 0.0
    walks: PositiveInt = 4
    validation_classes: NonNegativeInt | list[int | str] | None = 0

    def splits(self, data: Any, rng: Generator) -> list[ro.Split]:
        graph = as_graph(data)
        walked = self.label_free(graph)

        def training(classes: list[Any]) -> ro.Source:
            if not self.labelled:
                return walked
            return partial(
                self._mixed, walked, self.replace(queries=self.walks).source(graph, classes)
            )

        return [
            ro.Split(
                train=training(train),
                validation=self.source(graph, validation) if validation else None,
                test=self.source(graph, test),
                outputs=self.ways,
                shared=not (self.labelled or validation),
            )
            for train, validation, test in self.class_splits(graph, rng)
        ]

    def label_free(self, data: Any) -> ro.Source:
        """Return the source of walk episodes. The graph needs no labels."""
        graph = as_graph(data)
        if len(linked := np.flatnonzero(graph.degree)) < self.ways:
            raise ValueError(
                f"Walks need {self.ways} linked nodes, and the graph has {len(linked)}."
            )
        return partial(self._walked, graph, linked)

    def _walked(self, graph: Graph, linked: np.ndarray, count: int, rng: Generator) -> ro.Tasks:
        roots = linked[self.distinct(np.full(count, len(linked)), self.ways, rng)]
        nodes = roots[..., None].repeat(self.shots + self.walks, -1)
        lengths = rng.integers((self.length + 1) // 2, self.length + 1, nodes.shape)
        lengths[..., 0] = 0
        links = graph.adjacency
        for step, choice in enumerate(rng.random((self.length, *nodes.shape))):
            onwards = links.indices[
                links.indptr[nodes] + (choice * graph.degree[nodes]).astype(int)
            ]
            nodes = np.where(step < lengths, onwards, nodes)
        return self.tasks(nodes)

    def _mixed(self, walked: ro.Source, known: ro.Source, count: int, rng: Generator) -> ro.Tasks:
        both = ro.Tasks.cat([walked(count, rng), known(count, rng)])
        return both[
            torch.arange(count) + count * torch.from_numpy(rng.random(count) < self.labelled)
        ]
