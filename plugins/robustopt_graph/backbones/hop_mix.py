"""The default backbone: label-free views of each node, and a small prior that mixes them."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustopt_graph.backbones.propagated import Propagated
from robustopt_graph.graph import Graph, Matrix
from robustopt_graph.propagation import Step, as_tensor, hops
from robustopt_graph.prototypes import Prototypes
from robustopt_graph.reduction import Reduction, structure, whitening

DEPTHS = 0, 1, 2, 4, 8, 16
WIDTH = 32
WIDE = 256
"""The directions that neighbours share are sought among this many leading ones."""
_REFERENCES = 2048
"""Lookalikes are sought among this many nodes."""
_DOUBT = 0.65
"""An edge is half believed if its ends agree by this share of what linked nodes usually do."""
_CROWDED = 8
"""The mean degree at which the gate is half as steep."""
_OWN_VIEWS = len(DEPTHS) + 2


class HopMix(Propagated):
    """Gives each node views of 32 numbers, and meta-learns how to mix them.

    Six views are hops 0, 1, 2, 4, 8 and 16 of the feature directions that neighbours share. One
    is the node's own features, and one its place in the graph. Three more are the same for its
    lookalikes: the nodes that resemble it, linked or not. With ``X`` the `Reduction` of the
    features, ``P`` the shared directions, and ``z_i`` row ``i`` of ``[X P, X]``::

        c_ij  = cos(z_i, z_j)
        A_ij  = sigmoid(k m / v (c_ij - 0.65 m)), over its mean on the edges
        hop_t = (D^-1/2 (A + I) D^-1/2)^t X P

    ``m`` is the mean of ``c`` on the edges and ``v`` its variance on all pairs, so ``m / v`` is
    the slope of the log-odds that a pair is linked and not random. Where features say nothing of
    the links, it is zero and every edge counts alike. ``k = 1 / (1 + (mean degree / 8)^4)`` opens
    the gate on dense graphs, where one edge matters little and gating costs clean accuracy.
    """

    def floats(self, graph: Graph) -> int:
        per_node = 2 * min(graph.width, WIDE) + 2 * (_OWN_VIEWS + 3) * WIDTH
        return per_node * len(graph) + 14 * graph.adjacency.nnz

    def encoder(self, graph: Graph, x: Matrix, step: Step) -> "Views":
        return Views(graph, x, step)

    def build(self, inputs: Tensor, outputs: int) -> Prototypes:
        return Prototypes(Mixer(), 3 * WIDTH + 1, outputs)


class Views:
    """The encoder of `HopMix`, fitted to one graph.

    Attributes:
        reduce: Brings the features to at most 256 columns.
        place: Each node's place in the graph.
        linked: How far linked nodes' features are related: their first canonical correlation.
    """

    def __init__(self, graph: Graph, x: Matrix, step: Step) -> None:
        self._featured = graph.features is not None
        # The columns that stand in for missing features are weighted and ordered already.
        self.reduce = Reduction.fit(x, WIDE) if self._featured else nn.Identity()
        wide = _levelled(self.reduce(as_tensor(x)))
        self._shared = _shared_directions(wide, step)
        self.linked = _correlation(wide[:, :WIDTH], graph)
        self.place = _levelled(structure(graph, WIDTH)) if self._featured else wide
        self._caution = 1 / (1 + float(graph.degree.mean() / _CROWDED) ** 4)
        shuffled = torch.randperm(len(graph), generator=torch.Generator().manual_seed(0))
        self._references = shuffled[:_REFERENCES]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        views = [F.pad(v, (0, WIDTH - v.shape[1])) for v in self._own(self.reduce(x), step)]
        mixed = [sum(views[1:-2], views[0]), *views[-2:]]
        views += _lookalikes(torch.cat(mixed, 1), self._references).split(WIDTH, 1)
        return torch.stack(views, 1)

    def gated(self, wide: Tensor, step: Step) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return ``X P`` and the gated step, given the reduced features ``X``."""
        start = _levelled(_levelled(wide) @ self._shared)
        return start, _gated(step, start, wide, self._caution) if self._featured else step

    def _own(self, wide: Tensor, step: Step) -> Iterator[Tensor]:
        # Where links say nothing of the features, propagation only adds noise.
        trust = min(max((self.linked - 0.05) / 0.15, 0.02), 1)
        start, spread = self.gated(wide, step)
        for depth, hop in enumerate(hops(spread, start, DEPTHS[-1])):
            if depth in DEPTHS:
                yield trust * (hop - hop.mean(0))
        yield (1.1 - trust) * _levelled(wide[:, :WIDTH])
        yield 0.1 * _levelled(spread(self.place))


class Mixer(nn.Module):
    """Weighs each view, and tilts it towards its leading or its trailing directions."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(_OWN_VIEWS, 1))
        self.tilt = nn.Parameter(torch.zeros(_OWN_VIEWS, 1))
        self.lift = nn.Parameter(torch.tensor(0.1))
        self.likeness = nn.Parameter(torch.full((3, 1), 0.6))

    def forward(self, views: Tensor) -> Tensor:
        rank = torch.arange(1, WIDTH + 1, device=views.device, dtype=views.dtype)
        own, alike = views.split(_OWN_VIEWS, -2)
        own = own * (self.gain + self.tilt * (rank / 4).log() / 2).exp()
        mixed = torch.cat([own[..., :-2, :].sum(-2, keepdim=True), own[..., -2:, :]], -2)
        # One constant coordinate lets the cosine tell a short vector from a long one.
        lift = self.lift.expand(*views.shape[:-2], 1)
        return torch.cat([(mixed + self.likeness * alike).flatten(-2), lift], -1)


def _gated(step: Step, shared: Tensor, wide: Tensor, caution: float) -> Callable[[Tensor], Tensor]:
    """Return the step with less weight on the edges whose ends' features disagree."""
    z = F.normalize(torch.cat([shared, _levelled(wide)], 1))
    variance = (z.T @ z / len(z)).square().sum() + 1e-12

    def gate(cosines: Tensor, weights: Tensor) -> Tensor:
        shares = weights / (weights.sum() + 1e-12)
        usual = (shares * cosines).sum().clamp_min(0)
        belief = torch.sigmoid(caution * usual / variance * (cosines - _DOUBT * usual))
        return belief / ((shares * belief).sum() + 1e-12)

    return step.gated(z, gate)


def _lookalikes(x: Tensor, references: Tensor) -> Tensor:
    """Average the references' directions, weighted by their likeness to each row, at its length."""
    unit = F.normalize(x)[None, None]
    known = unit[:, :, references]
    mean = F.scaled_dot_product_attention(unit, known, known, scale=10)[0, 0]
    return mean * torch.linalg.vector_norm(x, dim=1, keepdim=True)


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


def _levelled(x: Tensor) -> Tensor:
    """Centre the rows, and bring all but the shortest close to unit length."""
    x = x - x.mean(0)
    squares = torch.linalg.vector_norm(x, dim=1, keepdim=True).square()
    return x * (squares + 0.1 * squares.mean() + 1e-30).rsqrt()
