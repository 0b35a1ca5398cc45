"""Attacks on a graph's raw features and its edges. The model's prior stays as it was trained."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import robustopt as ro
from robustopt_graph.backbones.propagated import Encoder, Propagated
from robustopt_graph.backbones.smoothed import Smoothed
from robustopt_graph.limits import require_memory
from robustopt_graph.propagation import WeightedStep, as_tensor, step_of
from robustopt_graph.prototypes import ProtoMAML, soft_error
from robustopt_graph.reduction import features_of
from robustopt_io import Graph

_OTHER = Smoothed(hops=2, tfidf=False)
"""Transfer attacks are computed on this model, which trusts every edge and every entry."""
_STEEPEST = 0.45, 0.1, 0.01

Attacks = Iterator[tuple[str, Any]]
"""The name of each attack, and every node's input to the model after it."""


class Attacker:
    """Attacks all the tasks of a batch at once, by the gradient through a backbone's encoder.

    A defence can flatten its own gradient without being any safer. So each attack is computed
    both on the model itself (``own``) and on an undefended one (``transfer``).
    """

    def __init__(self, backbone: Propagated, graph: Graph) -> None:
        self._backbone, self._graph = backbone, graph
        self._x, self._step = features_of(graph), step_of(graph)

    def features(self, adapter: ro.AdversarialAdapter, tasks: ro.Tasks, radius: float) -> Attacks:
        """Meet each graph of `shifted` with the weighting as it was ``kept``, and ``refitted``."""
        for name, shifted in self.shifted(adapter, tasks, radius):
            yield f"{name}, kept", self._backbone.encoded(self._encode, shifted)
            yield f"{name}, refitted", self._backbone.prepare(shifted)

    def edges(self, adapter: ro.AdversarialAdapter, tasks: ro.Tasks, share: float) -> Attacks:
        """Refit to the graph that each source has `rewired`."""
        for source, attacker, victim in self.sources(adapter, tasks):
            yield source, self._backbone.prepare(attacker.rewired(victim, tasks, share))

    def shifted(
        self, adapter: ro.AdversarialAdapter, tasks: ro.Tasks, radius: float
    ) -> Iterator[tuple[str, Graph]]:
        """Move each node's raw features up the gradient, by ``radius`` times their length.

        It yields a graph for each source and each way to spread the shift.
        """
        require_memory("An attack on features", 10 * len(self._graph) * self._graph.width)
        clean = as_tensor(self._x).to_dense()
        length = radius * clean.norm(dim=1, keepdim=True)
        for source, attacker, victim in self.sources(adapter, tasks):
            for spread, slope in _spreads(attacker._slope(victim, tasks, clean), clean):
                x = clean.addcmul(length, F.normalize(slope, eps=1e-30))
                yield f"{source}, {spread}", replace(self._graph, features=x.numpy())

    def sources(
        self, adapter: ro.AdversarialAdapter, tasks: ro.Tasks
    ) -> Iterator[tuple[str, "Attacker", ro.AdversarialAdapter]]:
        """Yield each model that attacks are computed on: its name, attacker and adapter."""
        yield "own", self, adapter
        other = Attacker(_OTHER, self._graph)
        inputs = other._encode(as_tensor(self._x), self._step)
        learner = ProtoMAML(_OTHER.build(inputs, int(tasks.support_y.max()) + 1))
        means = ro.AdversarialAdapter(
            learner, soft_error, steps=0, adversary=None, query_adversary=None
        )
        yield "transfer", other, means

    @torch.enable_grad()
    def _slope(self, adapter: ro.AdversarialAdapter, tasks: ro.Tasks, x: Tensor) -> Tensor:
        x = x.clone().requires_grad_()
        step = WeightedStep(self._graph.edge_index, torch.tensor(self._graph.weighted.data), len(x))
        return torch.autograd.grad(_margin(adapter, tasks, self._encode(x, step)), x)[0]

    @torch.enable_grad()
    def rewired(self, adapter: ro.AdversarialAdapter, tasks: ro.Tasks, share: float) -> Graph:
        """Flip a share of the edges, chosen on this model by PRBCD (Geisler et al., 2021)."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # It remarks that contrib may change.
            from torch_geometric.contrib.nn import PRBCDAttack

        def margin(x: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
            weights = weights * torch.from_numpy(_weights(self._graph, edges.numpy()))
            step = WeightedStep(edges, weights, len(self._graph))
            return _margin(adapter, tasks, self._encode(x, step))

        x, edges = as_tensor(self._x), self._graph.edge_index
        weights = torch.ones(edges.shape[1], requires_grad=True)
        if not self._encode(x, WeightedStep(edges, weights, len(self._graph))).requires_grad:
            return self._graph  # The backbone ignores the edges.
        budget = max(int(share * edges.shape[1] / 2), 1)
        settings = {"epochs": 15, "epochs_resampling": 10, "max_final_samples": 3, "log": False}
        attack = PRBCDAttack(_Model(margin), 50 * budget, loss=lambda m, *_: m, **settings)
        edges, _ = attack.attack(x, edges, torch.zeros(len(self._graph)), budget)
        return _with_edges(self._graph, edges.numpy())

    @cached_property
    def _encode(self) -> Encoder:
        return self._backbone.encoder(self._graph, self._x, self._step)


def _spreads(slope: Tensor, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield the slope on all of each node's features, on those it has, and on the steepest."""
    yield "all", slope
    if not x.all():
        yield "present", slope * (x != 0)
    counts = {int(share * x.shape[1]): f"{share:.0%}" for share in _STEEPEST} | {1: "one"}
    order = slope.abs().topk(max(counts), dim=1).indices
    for count in filter(None, counts):
        kept = order[:, :count]
        yield counts[count], torch.zeros_like(slope).scatter_(1, kept, slope.gather(1, kept))


def flipped(graph: Graph, share: float, seed: int) -> Graph:
    """Flip a share of the edges at random: half of the flips remove an edge, half add one."""
    rng, edges = np.random.default_rng(seed), np.stack(sp.triu(graph.adjacency).nonzero())
    count = round(share * edges.shape[1] / 2)
    added = rng.integers(len(graph), size=(2, count))
    return _with_edges(graph, np.hstack([rng.permutation(edges, axis=1)[:, count:], added]))


def _with_edges(graph: Graph, edges: np.ndarray) -> Graph:
    weights = None if graph.weights is None else _weights(graph, edges)
    links = Graph.of(edges, graph.ids, weights=weights)
    return replace(graph, adjacency=links.adjacency, weights=links.weights)


def _weights(graph: Graph, edges: np.ndarray) -> np.ndarray:
    """An edge that the graph has keeps its weight, and a new one weighs 1."""
    weights = graph.weighted[edges[0], edges[1]]
    return np.where(weights > 0, weights, np.float32(1))


def _margin(adapter: ro.AdversarialAdapter, tasks: ro.Tasks, inputs: Tensor) -> Tensor:
    device = next(adapter.parameters()).device
    ready = tasks.map_inputs(lambda nodes: inputs[nodes]).to(device)
    return adapter.meta_loss(ready, loss=ro.margin_loss).cpu()


class _Model(nn.Module):
    def __init__(self, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = run
