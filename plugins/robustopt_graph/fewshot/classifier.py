"""Class probabilities from labelled examples, all given by position."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustopt_graph.backbones.hop_mix import HopMix
from robustopt_graph.defence import Defence
from robustopt_graph.fewshot.experts import thinned
from robustopt_graph.fewshot.panel import Panel
from robustopt_graph.fewshot.pool import Pool, shipped
from robustopt_graph.fewshot.prior import train_prior
from robustopt_graph.fewshot.reasons import Reasons, reasons
from robustopt_graph.fewshot.rehearsal import rehearse
from robustopt_graph.fewshot.spaces import Spaces
from robustopt_graph.prototypes import Prototypes
from robustopt_io import Graph

_ROWS, _CELLS = 20_000, 10**6
"""The most nodes, and the most nodes times classes, that are scored at once."""
_MOVERS = 4000
"""The most queries that move the class means."""
_BODY = "module.body."


@dataclass(frozen=True, eq=False)
class Classifier:
    """The default model on one graph.

    Attributes:
        graph: The graph, with the labels that the mixer was trained on.
        views: Its nodes' views, from `HopMix`.
        prior: The trained weights that mix the views.
        spaces: Returns the graph's `Spaces`, which a loaded model builds when it first needs them.
        pool: The prior of the `Pool`.
        shift: What the known classes say of the experts' weights, for new classes.
        defence: What the views and the spaces were made with.
    """

    graph: Graph
    views: Tensor
    prior: dict[str, Tensor]
    spaces: Callable[[], Spaces]
    pool: Mapping[str, Any] = field(default_factory=shipped)
    shift: Tensor | None = None
    defence: Defence = field(default_factory=Defence.of)

    def trained(self, seed: int, rehearsed: bool = True) -> "Classifier":
        """Return the classifier after it has learned from its graph's known classes."""
        mixed = replace(self, prior=train_prior(self.graph, self.views, seed), shift=None)
        return mixed.rehearsed(seed) if rehearsed else mixed

    def rehearsed(self, seed: int) -> "Classifier":
        """Return the classifier with the shift that episodes of its known classes call for."""
        shift = rehearse(self.graph, self.spaces(), self.embeddings, self._pool, seed)
        found = replace(self, shift=shift)
        vars(found)["embeddings"] = self.embeddings
        return found

    @cached_property
    def embeddings(self) -> Tensor:
        """The mixed views, at unit length."""
        mixer = HopMix().build(self.views, 2).body.to(self.views.device, self.views.dtype)
        mine = {k.removeprefix(_BODY): v for k, v in self.prior.items() if k.startswith(_BODY)}
        mixer.load_state_dict(mine)
        with torch.no_grad():
            z = torch.empty(len(self.views), mixer(self.views[:1]).shape[1], dtype=self.views.dtype)
            for rows, part in zip(z.split(_ROWS), self.views.split(_ROWS), strict=True):
                rows.copy_(F.normalize(mixer(part)))
        return z

    def probabilities(self, *task: Any, **options: Any) -> Tensor:
        """Return ``[queries, classes]``. The arguments are those of `chunks`."""
        return torch.cat(list(self.chunks(*task, **options)))

    def chunks(
        self,
        nodes: np.ndarray,
        y: np.ndarray,
        queries: np.ndarray,
        transductive: bool = False,
        new: np.ndarray | None = None,
    ) -> Iterator[Tensor]:
        """Yield the queries' probabilities in turn. `Panel` describes the examples."""
        panel, weights, sizes = self._decided(nodes, y, new)
        size = _chunk(y)
        moved = None
        if transductive:
            movers = queries[self.spaces().order[queries].argsort()[: min(size, _MOVERS)]]
            moved = self._transduced(nodes, y, movers, panel(movers) @ weights)
        for start in range(0, len(queries), size):
            chunk = queries[start : start + size]
            logits = panel(chunk) @ weights + sizes
            yield (logits if moved is None else logits + moved(chunk)).softmax(-1)

    def reasons(
        self, nodes: np.ndarray, y: np.ndarray, queries: np.ndarray, labels: np.ndarray, new: Any
    ) -> Iterator[Reasons]:
        """Yield the reasons for the queries' labels in turn."""
        (panel, weights, _), size = self._decided(nodes, y, new), min(_chunk(y), 2000)
        for start in range(0, len(queries), size):
            chunk, found = queries[start : start + size], labels[start : start + size]
            yield reasons(
                self.spaces(), self.embeddings, (nodes, y), chunk, found, panel(chunk), weights
            )

    def unseen(self, nodes: np.ndarray, y: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield examples' places, with their probabilities from experts that did not see them."""
        panel, weights, _ = self._decided(nodes, y, None)
        for held, score in panel.folds():
            for places in np.array_split(held, 1 + len(held) // _chunk(y)):
                yield places, (score(places) @ weights).softmax(-1)

    def _decided(self, nodes: np.ndarray, y: np.ndarray, new: Any) -> tuple[Panel, Tensor, Tensor]:
        """Return the experts, their weights, and what each class gains by its size."""
        graph, spaces = self.graph, self.spaces()
        panel = Panel(spaces, self.embeddings, nodes, y, new)
        # The shift was learned with one example a class, and fades as the examples speak.
        fading = float(np.mean(1 / np.bincount(y))) ** 0.5 * (new is None or bool(new.all()))
        learned = 0.0 if self.shift is None else fading * self.shift
        held = panel.held_out()
        # The graph tells the classes' sizes only if it is known to hold no other class.
        covered = (graph.y[nodes] >= 0).sum() == (graph.y >= 0).sum()
        among = (
            None if graph.kinds is None else spaces.shuffled[graph.alike(nodes)[spaces.shuffled]]
        )
        crowd = panel.crowd(among) if covered and len(held[1]) else None
        return panel, *self._pool.decide(*held, panel.traits, crowd, learned)

    def _transduced(
        self, nodes: np.ndarray, y: np.ndarray, movers: np.ndarray, pooled: Tensor
    ) -> Callable[[np.ndarray], Tensor]:
        """Return the change in logits when the queries move the class means.

        It replaces the part of the pooled logits that the unmoved means explain, at equal size.
        """
        z, (nodes, y) = self.embeddings, thinned(self.spaces(), nodes, y)
        model = Prototypes(nn.Identity(), z.shape[1], pooled.shape[1])
        examples = z[nodes], torch.from_numpy(y)
        before, (after, bias) = model.solve(*examples), model.transduce(*examples, z[movers])
        before, after, bias = (each - each.mean(0) for each in (before, after, bias))
        old, moved = z[movers] @ before.T, z[movers] @ after.T + bias
        share = ((old * pooled).sum() / (old.square().sum() + 1e-12)).clamp_min(0)
        ratio = old.norm() / (moved.norm() + 1e-12)
        return lambda chunk: share * (z[chunk] @ (ratio * after - before).T + ratio * bias)

    @cached_property
    def _pool(self) -> Pool:
        return Pool.of(self.pool)


def _chunk(y: np.ndarray) -> int:
    return max(min(_ROWS, _CELLS // (int(y.max()) + 1)), 1)
