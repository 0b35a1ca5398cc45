"""The default backbone: label-free views of each node, and a small prior that mixes them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustopt_graph.backbones.propagated import Encoder, Propagated
from robustopt_graph.graph import Graph, Matrix
from robustopt_graph.propagation import Step, as_tensor, hops
from robustopt_graph.prototypes import Prototypes
from robustopt_graph.reduction import Reduction, structure, whitening

DEPTHS = 0, 1, 2, 4, 8, 16
WIDTH = 32
WIDE = 256
"""The directions that neighbours share are sought among this many leading ones."""


class HopMix(Propagated):
    """Gives each node eight views of 32 numbers, and meta-learns how to mix them.

    Six views are hops 0, 1, 2, 4, 8 and 16 of the feature directions that neighbours share. One
    is the node's own features, and one its place in the graph.
    """

    def floats(self, graph: Graph) -> int:
        per_node = 3 * min(graph.width, WIDE) + 3 * (len(DEPTHS) + 2) * WIDTH
        return per_node * len(graph) + 12 * graph.adjacency.nnz

    def encoder(self, graph: Graph, x: Matrix, step: Step) -> Encoder:
        reduce = Reduction.fit(x, WIDE)
        wide = _levelled(reduce(as_tensor(x)))
        shared = _shared_directions(wide, step)
        trust = _trust(wide[:, :WIDTH], graph)
        place = _levelled(structure(graph, WIDTH))

        def encode(x: Tensor, step: Step) -> Tensor:
            wide = reduce(x)
            own, signal = _levelled(wide[:, :WIDTH]), _levelled(_levelled(wide) @ shared)
            spread = enumerate(hops(step, signal, DEPTHS[-1]))
            views = [trust * (hop - hop.mean(0)) for depth, hop in spread if depth in DEPTHS]
            views += [(1.1 - trust) * own, 0.1 * _levelled(step(place))]
            return torch.stack([F.pad(view, (0, WIDTH - view.shape[1])) for view in views], 1)

        return encode

    def build(self, inputs: Tensor, outputs: int) -> nn.Module:
        return Prototypes(Mixer(), 3 * WIDTH + 1, outputs)


class Mixer(nn.Module):
    """Weighs each view, and tilts it towards its leading or its trailing directions."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(len(DEPTHS) + 2, 1))
        self.tilt = nn.Parameter(torch.zeros(len(DEPTHS) + 2, 1))
        self.lift = nn.Parameter(torch.tensor(0.1))

    def forward(self, views: Tensor) -> Tensor:
        rank = torch.arange(1, WIDTH + 1, device=views.device, dtype=views.dtype)
        mixed = views * (self.gain + self.tilt * (rank / 4).log() / 2).exp()
        # One constant coordinate lets the cosine tell a short vector from a long one.
        lift = self.lift.expand(*views.shape[:-2], 1)
        return torch.cat([mixed[..., :-2, :].sum(-2), mixed[..., -2:, :].flatten(-2), lift], -1)


def _shared_directions(x: Tensor, step: Step) -> Tensor:
    """Return the directions along which nodes agree with those one and two hops away.

    This is a canonical correlation analysis with a ridge. Each direction is weighted by a power
    of its correlation.
    """
    near = step(x)
    white = whitening(x, ridge=1.5)
    values, rotation = torch.linalg.eigh(white.T @ (x.T @ near + near.T @ near) @ white)
    return white @ (rotation * values.clamp_min(0) ** 1.25).flip(1)[:, :WIDTH]


def _trust(x: Tensor, graph: Graph) -> float:
    """Return how far linked nodes' features are related, from 0 to 1.

    Where they are not, propagation only adds noise, and the prior starts at the features alone.
    """
    linked = x.T @ (as_tensor(graph.adjacency) @ x)
    degree = torch.from_numpy(graph.degree).to(x.dtype)[:, None]
    white = whitening(x * degree.sqrt(), ridge=0.1)
    correlation = torch.linalg.eigvalsh(white.T @ linked @ white).abs().max()
    return float(((correlation - 0.05) / 0.15).clamp(0.02, 1))


def _levelled(x: Tensor) -> Tensor:
    """Centre the rows, and bring all but the shortest close to unit length."""
    x = x - x.mean(0)
    squares = torch.linalg.vector_norm(x, dim=1, keepdim=True).square()
    return x * (squares + 0.1 * squares.mean() + 1e-30).rsqrt()
