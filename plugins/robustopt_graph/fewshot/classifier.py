"""Calibrated class probabilities from labelled examples, all given by position."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import robustopt as ro
from robustopt_graph.episodes import Episodes
from robustopt_graph.fewshot.calibration import out_of_fold, sharpening
from robustopt_graph.fewshot.prior import adapter_for, classes_with
from robustopt_graph.fewshot.probe import Probe
from robustopt_graph.graph import Graph

_CHUNK = 20_000
_MOST_EXAMPLES = 50_000
_ENOUGH_TO_HOLD_OUT = 40
_COMMON = 10
"""The probe takes part in telling apart the classes with at least this many examples."""


class Classifier:
    """The default model on one graph.

    Args:
        graph: The graph, with the labels that the prior was trained on.
        views: Its nodes' inputs.
        prior: The trained weights.
        probe: Returns the graph's `Probe`, which is built only if it is needed.
    """

    def __init__(
        self, graph: Graph, views: Tensor, prior: dict[str, Tensor], probe: Callable[[], Probe]
    ) -> None:
        self.graph, self.views, self.prior, self.probe = graph, views, prior, probe
        self._adapter = cache(partial(adapter_for, prior, views))
        self._factor_of_episodes = cache(self._calibrate_on_episodes)

    def probabilities(
        self, nodes: np.ndarray, y: np.ndarray, queries: np.ndarray, transductive: bool = False
    ) -> Tensor:
        """Return ``[queries, classes]``, given examples of each of the classes 0, 1, ..."""
        nodes, y = _thinned(nodes, y)
        counts = np.bincount(y)

        def means(*arrays: np.ndarray) -> Tensor:
            batch = (torch.from_numpy(array)[None] for array in arrays)
            return self.logits(len(counts), transductive, *batch)[0]

        if counts[counts > 1].sum() < _ENOUGH_TO_HOLD_OUT:
            shots = int(1 / np.mean(1 / counts) + 0.5)
            factor = self._factor_of_episodes(len(counts), shots, transductive)
            return (factor * means(nodes, y, queries)).softmax(-1)
        held, truth = out_of_fold(means, nodes, y)
        # A class may have few examples because it is rare or because it is new; this meets halfway.
        bias, common = torch.tensor(counts).log() / 2, torch.tensor(counts >= _COMMON)
        chances = (sharpening(held, truth, 0.5, bias) * means(nodes, y, queries) + bias).softmax(-1)
        if common.sum() > 1:
            many = common.numpy()[y]
            examples = nodes[many], np.unique(y[many], return_inverse=True)[1]
            rival, among = out_of_fold(self.probe(), *examples), common[truth]
            if _accuracy(*rival) > _accuracy(held.where(common, -torch.inf)[among], truth[among]):
                # The probe would ignore rare classes, so it only divides the common ones' share.
                scores = sharpening(*rival, guess=8.0) * self.probe()(*examples, queries)
                chances[:, common] = chances[:, common].sum(1, keepdim=True) * scores.softmax(-1)
        return chances

    @torch.no_grad()
    def logits(
        self, ways: int, transductive: bool, nodes: Tensor, y: Tensor, queries: Tensor
    ) -> Tensor:
        """Return ``[tasks, queries, ways]`` for a batch of tasks on nodes."""
        adapter, x, y = self._adapter(ways), self.views[nodes], y.to(self.views.device)
        chunks = (self.views[chunk] for chunk in queries.split(_CHUNK, dim=1))
        if transductive:
            model = adapter.learner.module
            embedded = torch.cat([model.embed(chunk) for chunk in chunks], 1)
            return model.transduce(model.embed(x), y, embedded).cpu()
        tasks = (ro.Tasks(x, y, chunk, y.new_zeros(chunk.shape[:2])) for chunk in chunks)
        return torch.cat([adapter.predict(chunk).cpu() for chunk in tasks], 1)

    def _calibrate_on_episodes(self, ways: int, shots: int, transductive: bool) -> float:
        """Calibrate on episodes of the known classes that are shaped like the user's task."""
        guess = 0.25 if transductive else 0.5 * shots / (shots + 0.6)
        classes = classes_with(self.graph, shots + 5)
        if len(classes) < 2:
            return guess
        ways = min(ways, len(classes))
        source = Episodes(ways=ways, shots=shots, queries=5).source(self.graph, classes)
        tasks = source(1 + 600 // ways, np.random.default_rng(0))
        logits = self.logits(ways, transductive, tasks.support_x, tasks.support_y, tasks.query_x)
        factor = sharpening(logits.flatten(0, 1), tasks.query_y.flatten(), guess)
        # New classes may be harder or easier than the known ones, of which there are only a few.
        trust = 1 - 1 / len(classes)
        return factor**trust * guess ** (1 - trust)


def _thinned(nodes: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keep a share of very many examples, but no fewer than 100 of a class."""
    if len(y) <= _MOST_EXAMPLES:
        return nodes, y
    order = np.random.default_rng(0).permutation(len(y))
    rank = pd.Series(y[order]).groupby(y[order]).cumcount().to_numpy()
    kept = order[(rank < 100) | (np.arange(len(y)) < _MOST_EXAMPLES)]
    return nodes[kept], y[kept]


def _accuracy(logits: Tensor, y: Tensor) -> Tensor:
    return (logits.argmax(-1) == y).float().mean()
