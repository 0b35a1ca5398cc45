"""A linear classifier on wide features, for classes that have many examples."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt_graph.backbones.hop_mix import WIDE
from robustopt_graph.graph import Graph
from robustopt_graph.propagation import hops, step_of
from robustopt_graph.reduction import reduced, structure

_RIDGE = 2.0


class Probe:
    """Ridge regression of the classes on two hops of the features, and on the nodes' places.

    A class mean in 97 dimensions stops improving after some tens of examples; this does not.
    """

    def __init__(self, graph: Graph) -> None:
        x, step = reduced(graph, WIDE), step_of(graph)
        parts = [*hops(step, x - x.mean(0), 2), step(structure(graph))]
        self._parts = [F.normalize(part, out=part) for part in parts]

    def __call__(self, nodes: np.ndarray, y: np.ndarray, queries: np.ndarray) -> Tensor:
        """Return the queries' scores, after a fit to the labels ``y`` of ``nodes``."""
        x, targets = self._features(nodes), F.one_hot(torch.from_numpy(y)).float()
        gram = (x.T @ x).double() + _RIDGE * torch.eye(x.shape[1])
        weights = torch.linalg.solve(gram, (x.T @ targets).double()).float()
        chunks = np.array_split(queries, 1 + len(queries) // 20_000)
        return torch.cat([self._features(chunk) @ weights for chunk in chunks])

    def _features(self, nodes: np.ndarray) -> Tensor:
        return F.pad(torch.cat([part[nodes] for part in self._parts], 1), (0, 1), value=1)
