"""What linked nodes' features have in common, and which edges that makes doubtful."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustopt_graph.graph import Graph, Matrix
from robustopt_graph.propagation import Step, as_tensor
from robustopt_graph.reduction import Reduction, levelled, whitening

WIDTH = 32
WIDE = 256
"""The directions that neighbours share are sought among this many leading ones."""
_DOUBT = 0.9
"""An edge is half believed if its ends agree by this share of what linked nodes usually do."""
_STEEPNESS = 1.5
_CROWDED = 8
"""The mean degree at which the gate is half as steep."""


class Agreement:
    """The feature directions ``P`` that neighbours share, and a gate on the edges.

    With ``X`` the `Reduction` of the features, and ``z_i`` row ``i`` of ``[X P, X]``::

        c_ij = cos(z_i, z_j)
        A_ij = sigmoid(k m / v (c_ij - 0.9 m)), over its mean on the edges

    ``m`` is the mean of ``c`` on the edges and ``v`` its variance on all pairs, so ``m / v`` is
    the slope of the log-odds that a pair is linked and not random. Where features say nothing of
    the links, it is zero and every edge counts alike. ``k = 1.5 / (1 + (mean degree / 8)^4)``
    opens the gate on dense graphs, where one edge matters little and gating costs clean accuracy.

    Attributes:
        reduce: Brings the features to at most 256 columns.
        linked: How far linked nodes' features are related: their first canonical correlation.
    """

    def __init__(self, graph: Graph, x: Matrix, step: Step) -> None:
        self._featured = graph.features is not None
        # The columns that stand in for missing features are weighted and ordered already.
        self.reduce = Reduction.fit(x, WIDE) if self._featured else nn.Identity()
        wide = levelled(self.reduce(as_tensor(x)))
        self._shared = _shared_directions(wide, step)
        self.linked = _correlation(wide[:, :WIDTH], graph)
        self._caution = _STEEPNESS / (1 + float(graph.degree.mean() / _CROWDED) ** 4)

    def gated(self, wide: Tensor, step: Step) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return ``X P`` and the gated step, given ``X``."""
        start = levelled(levelled(wide) @ self._shared)
        return start, _gated(step, start, wide, self._caution) if self._featured else step


def _gated(step: Step, shared: Tensor, wide: Tensor, caution: float) -> Callable[[Tensor], Tensor]:
    """Return the step with less weight on the edges whose ends' features disagree."""
    z = F.normalize(torch.cat([shared, levelled(wide)], 1))
    variance = (z.T @ z / len(z)).square().sum() + 1e-12

    def gate(cosines: Tensor, weights: Tensor) -> Tensor:
        shares = weights / (weights.sum() + 1e-12)
        usual = (shares * cosines).sum().clamp_min(0)
        belief = torch.sigmoid(caution * usual / variance * (cosines - _DOUBT * usual))
        return belief / ((shares * belief).sum() + 1e-12)

    return step.gated(z, gate)


def _shared_directions(x: Tensor, step: Step) -> Tensor:
    """Return the directions along which nodes agree with those one and two hops away.

    This is a canonical correlation analysis with a ridge. Each direction is weighted by a power
    of its correlation.
    """
    near = step(x)
    white = whitening(x, ridge=1.5)
    values, rotation = torch.linalg.eigh(white.T @ (x.T @ near + near.T @ near) @ white)
    return white @ (rotation * values.clamp_min(0) ** 1.25).flip(1)[:, :WIDTH]


def _correlation(x: Tensor, graph: Graph) -> float:
    """Return the largest correlation, of either sign, between the features of linked nodes."""
    links = as_tensor(graph.weighted)
    white = whitening(x * (links @ torch.ones_like(x[:, :1])).sqrt(), ridge=0.1)
    return float(torch.linalg.eigvalsh(white.T @ (x.T @ (links @ x)) @ white).abs().max())
