"""What linked nodes' features have in common, and which edges that makes doubtful."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from robustopt_graph.defence import Defence
from robustopt_graph.graph import Graph, Matrix
from robustopt_graph.propagation import Step, as_tensor
from robustopt_graph.reduction import Reduction, levelled, whitening

WIDTH = 32
WIDE = 256
"""The directions that neighbours share are sought among this many leading ones."""

Map = Callable[[Tensor], Tensor]


class Agreement:
    """The feature directions ``P`` that neighbours share, and the step over the believed edges.

    With ``X`` the reduced features, a first gate compares the ends of each edge in ``X``, which no
    edge can change. ``P`` is sought over the edges that pass it, and a second gate compares the
    ends in ``X P``. All of it is differentiable, so an attack sees how its edges would turn ``P``.

    Attributes:
        reduce: Brings the features to at most 256 columns; see `reducer`.
        leading: The first 32 columns of ``X``.
        linked: How far linked nodes' features are related: their first canonical correlation.
        shared: ``X P``.
        spread: The step under the second gate. Without features, neither gate closes.
    """

    def __init__(self, graph: Graph, x: Tensor, step: Step, reduce: Map, defence: Defence) -> None:
        def gated(gate: int, z: Tensor) -> Map:
            return step if graph.features is None else defence.gated(gate, step, z)

        self.reduce, wide = reduce, reduce(x)
        self.leading, wide = levelled(wide[:, :WIDTH]), levelled(wide)
        self.linked = _correlation(wide[:, :WIDTH].detach(), graph)
        self.shared = levelled(wide @ _shared_directions(wide, gated(0, wide)))
        self.spread = gated(1, self.shared)


def reducer(graph: Graph, x: Matrix, defence: Defence) -> Map:
    """Fit the `Reduction`. The columns that stand in for missing features need none."""
    if graph.features is None:
        return nn.Identity()
    return Reduction.fit(x, WIDE, defence.log_knee.exp())


def _shared_directions(x: Tensor, step: Map) -> Tensor:
    """Return the directions along which nodes agree with those one and two hops away.

    This is a canonical correlation analysis with a ridge. Each direction is weighted by a power
    of its correlation. The gradient is that of one more round of the power method, since the
    eigenvectors' own is infinite where two eigenvalues meet.
    """
    near, white = step(x), whitening(x.detach(), ridge=1.5)
    across = x.T @ near
    agreement = white.T @ ((across + across.T) / 2 + near.T @ near) @ white
    values, rotation = torch.linalg.eigh(agreement.detach())
    return white @ agreement @ (rotation * values.clamp_min(0) ** 0.25).flip(1)[:, :WIDTH]


def _correlation(x: Tensor, graph: Graph) -> float:
    """Return the largest correlation, of either sign, between the features of linked nodes."""
    links = as_tensor(graph.weighted)
    white = whitening(x * (links @ torch.ones_like(x[:, :1])).sqrt(), ridge=0.1)
    return float(torch.linalg.eigvalsh(white.T @ (x.T @ (links @ x)) @ white).abs().max())
