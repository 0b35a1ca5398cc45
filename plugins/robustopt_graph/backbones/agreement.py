"""What linked nodes' features have in common, and which edges that makes doubtful."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from robustopt_graph.defence import Defence
from robustopt_graph.propagation import Step, as_tensor
from robustopt_graph.reduction import Reduction, levelled, whitening
from robustopt_io import Graph, Matrix

WIDTH = 32
WIDE = 256
"""The directions that neighbours share are sought among this many leading ones."""

Map = Callable[[Tensor], Tensor]


class Agreement:
    """The feature directions ``P`` that neighbours share, and the step over the believed edges.

    With ``X`` the reduced features, a first gate compares the ends of each edge in ``X``, which no
    edge can change. In each further round, ``P`` is sought over the edges that passed, and the next
    gate compares the ends in ``X P``. Chosen edges do much of their harm by turning ``P``, so all
    of this is differentiable, and an attack sees it.

    Attributes:
        reduce: Brings the features to at most 256 columns; see `reducer`.
        leading: The first 32 columns of ``X``.
        linked: How far linked nodes' features are related: their first canonical correlation.
        shared: ``X P``.
        spread: The step under the last gate. Without features, no gate closes.
    """

    spread: Map

    def __init__(self, graph: Graph, x: Tensor, step: Step, reduce: Map, defence: Defence) -> None:
        self.reduce, wide = reduce, reduce(x)
        self.leading, wide = levelled(wide[:, :WIDTH]), levelled(wide)
        self.linked = _correlation(wide[:, :WIDTH].detach(), graph)
        if graph.features is None:
            self.shared, self.spread = _shared(wide, step), step
            return
        self.spread = defence.gated(0, step, wide)
        for gate in range(1, len(defence.gates)):
            self.shared = _shared(wide, self.spread)
            self.spread = defence.gated(gate, step, self.shared)


def reducer(graph: Graph, x: Matrix, defence: Defence) -> Map:
    """Fit the `Reduction`. The columns that stand in for missing features need none."""
    if graph.features is None:
        return nn.Identity()
    return Reduction.fit(x, WIDE, defence.log_knee.exp())


def _shared(x: Tensor, step: Map) -> Tensor:
    """Project on the directions along which nodes agree with those one and two hops away.

    This is a canonical correlation analysis with a ridge. A node is its own neighbour, so noise
    agrees too, and a direction is weighted by what it has beyond that. The gradient is that of one
    more round of the power method; the eigenvectors' own is infinite where two eigenvalues meet.
    """
    noise = torch.randn(len(x), 8, generator=torch.Generator().manual_seed(0), dtype=x.dtype)
    chance = _agreement(noise, step).trace() / noise.square().sum()
    white = whitening(x.detach(), ridge=1.5)
    agreement = white.T @ (_agreement(x, step) - chance * (x.T @ x)) @ white
    leading = torch.linalg.eigh(agreement.detach()).eigenvectors.flip(1)[:, :WIDTH]
    return levelled(x @ (white @ agreement @ leading))


def _agreement(x: Tensor, step: Map) -> Tensor:
    near = step(x)
    across = x.T @ near
    return (across + across.T) / 2 + near.T @ near


def _correlation(x: Tensor, graph: Graph) -> float:
    """Return the largest correlation, of either sign, between the features of linked nodes."""
    links = as_tensor(graph.weighted)
    white = whitening(x * (links @ torch.ones_like(x[:, :1])).sqrt(), ridge=0.1)
    return float(torch.linalg.eigvalsh(white.T @ (x.T @ (links @ x)) @ white).abs().max())
