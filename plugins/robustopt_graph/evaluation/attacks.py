"""Attacks on a graph's raw features and its edges. The model's prior stays as it was trained."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import robustopt as ro
from robustopt_graph.backbones.propagated import Encoder, Propagated
from robustopt_graph.graph import Graph
from robustopt_graph.limits import require_memory
from robustopt_graph.propagation import as_tensor, step_of, weighted_step
from robustopt_graph.reduction import features_of


class Attacker:
    """Attacks all the tasks of a batch at once, by the gradient through a backbone's encoder.

    Each attack returns every node's input to the model afterwards.
    """

    def __init__(self, backbone: Propagated, graph: Graph) -> None:
        self._backbone, self._graph = backbone, graph
        self._x, self._step = features_of(graph), step_of(graph)

    def features(self, adapter: ro.AdversarialAdapter, tasks: ro.Tasks, radius: float) -> Tensor:
        """Move each node's raw features up the gradient, by ``radius`` times their length.

        If the backbone screens out that thinly spread shift, this also tries one on the features
        that a node has and one on a single feature, and keeps the most harmful.
        """
        require_memory("An attack on features", 8 * len(self._graph) * self._graph.width)
        clean = as_tensor(self._x).to_dense()
        with torch.enable_grad():
            x = clean.clone().requires_grad_()
            (slope,) = torch.autograd.grad(_margin(adapter, tasks, self._encode(x, self._step)), x)
        length = radius * clean.norm(dim=1, keepdim=True)

        def shifted(direction: Tensor) -> np.ndarray:
            return clean.addcmul(length, F.normalize(direction, eps=1e-30)).numpy()

        screened = self._backbone.screened
        found = [screened(spread := shifted(slope))]
        if found[0] is not spread:
            steepest = torch.arange(x.shape[1]) == slope.abs().argmax(1, keepdim=True)
            found += [screened(shifted(slope * kept)) for kept in (clean != 0, steepest)]
        tries = (self._encode(torch.from_numpy(each), self._step) for each in found)
        return max(tries, key=lambda inputs: _margin(adapter, tasks, inputs).item())

    def edges(self, adapter: ro.AdversarialAdapter, tasks: ro.Tasks, share: float) -> Tensor:
        """Flip a share of the edges, chosen by PRBCD (Geisler et al., 2021)."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # It remarks that contrib may change.
            from torch_geometric.contrib.nn import PRBCDAttack

        def margin(x: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
            step = weighted_step(edges, weights, len(self._graph))
            return _margin(adapter, tasks, self._encode(x, step))

        x, edges = as_tensor(self._x), self._graph.edge_index
        weights = torch.ones(edges.shape[1], requires_grad=True)
        with torch.enable_grad():
            clean = self._encode(x, weighted_step(edges, weights, len(self._graph)))
        if not clean.requires_grad:
            return clean  # The backbone ignores the edges.
        budget = max(int(share * edges.shape[1] / 2), 1)
        settings = {"epochs": 15, "epochs_resampling": 10, "max_final_samples": 3, "log": False}
        attack = PRBCDAttack(_Model(margin), 50 * budget, loss=lambda m, *_: m, **settings)
        with torch.enable_grad():
            edges, _ = attack.attack(x, edges, torch.zeros(len(self._graph)), budget)
        return self._backbone.prepare(_rewired(self._graph, edges.numpy()))

    @cached_property
    def _encode(self) -> Encoder:
        return self._backbone.encoder(self._graph, self._x, self._step)


def flipped(graph: Graph, share: float, seed: int) -> Graph:
    """Flip a share of the edges at random: half of the flips remove an edge, half add one."""
    rng, edges = np.random.default_rng(seed), np.stack(sp.triu(graph.adjacency).nonzero())
    count = round(share * edges.shape[1] / 2)
    added = rng.integers(len(graph), size=(2, count))
    return _rewired(graph, np.hstack([rng.permutation(edges, axis=1)[:, count:], added]))


def _rewired(graph: Graph, edges: np.ndarray) -> Graph:
    return replace(graph, adjacency=Graph.of(edges, graph.ids).adjacency)


def _margin(adapter: ro.AdversarialAdapter, tasks: ro.Tasks, inputs: Tensor) -> Tensor:
    device = next(adapter.parameters()).device
    ready = tasks.map_inputs(lambda nodes: inputs[nodes]).to(device)
    return adapter.meta_loss(ready, loss=ro.margin_loss).cpu()


class _Model(nn.Module):
    def __init__(self, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = run
