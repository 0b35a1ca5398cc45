"""Base embeddings from small neural networks, trained on the links alone."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch_geometric import nn as gnn
from torch_geometric.utils import dropout_edge, dropout_node

import robustopt as ro
from robustopt_io import Graph
from robustopt_tail.bases.walks import DeepWalk
from robustopt_tail.problem import MAX_DEGREE

_PAIRS, _NOISE = 2048, 3


class _Network(ro.Settings):
    """Trains on the whole graph at once. A learned table stands in for the nodes' features.

    Attributes:
        width: Length of a vector.
        steps: Updates.
        lr: Adam's rate.
    """

    most_nodes: ClassVar[int] = 200_000
    most_edges: ClassVar[int] = 1_000_000

    width: PositiveInt = 128
    steps: PositiveInt = 100
    lr: PositiveFloat = 0.005

    def __call__(self, graph: Graph, seed: int = 0) -> np.ndarray:
        """Return ``[nodes, width]`` vectors."""
        edges = graph.adjacency.nnz // 2
        if len(graph) > self.most_nodes or not 0 < edges <= self.most_edges:
            raise ValueError(
                f"{type(self).__name__} takes up to {self.most_nodes} nodes and 1 to "
                f"{self.most_edges} edges, not {len(graph)} and {edges}. Use DeepWalk."
            )
        with ro.seeded(seed), torch.enable_grad():
            return self._fit(graph, np.random.default_rng(seed)).detach().float().numpy()

    def _fit(self, graph: Graph, rng: Generator) -> Tensor:
        raise NotImplementedError

    def _table(self, graph: Graph) -> nn.Parameter:
        return nn.Parameter(0.1 * torch.randn(len(graph), self.width))

    def _descend(self, loss: Callable[[], Tensor], *parameters: nn.Parameter) -> None:
        optimizer = torch.optim.Adam(parameters, self.lr, fused=True)
        for _ in range(self.steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()


class GraphSAGE(_Network):
    """Two mean aggregators that tell nearby nodes from random ones (Hamilton et al., 2017).

    Attributes:
        boost: How many times more walks start at a tail, as in `DeepWalk`.
        max_degree: A tail has at most this many neighbours.
    """

    boost: PositiveInt = 1
    max_degree: PositiveInt = MAX_DEGREE

    def _fit(self, graph: Graph, rng: Generator) -> Tensor:
        walker = DeepWalk(length=4, boost=self.boost, max_degree=self.max_degree)
        walks = torch.from_numpy(walker.wander(graph, rng)).long()
        pairs = torch.cat([walks[:, [0, step]] for step in (1, 2, 3)]).T
        x, edges = self._table(graph), graph.edge_index
        model = gnn.GraphSAGE(self.width, self.width, num_layers=2)
        self._descend(lambda: _contrast(model(x, edges), pairs), x, *model.parameters())
        return model(x, edges)


class ARGA(_Network):
    """A graph autoencoder whose codes a critic pushes towards a Gaussian (Pan et al., 2018)."""

    def _fit(self, graph: Graph, rng: Generator) -> Tensor:
        x, edges = self._table(graph), graph.edge_index
        encoder = gnn.GCN(self.width, self.width, num_layers=2, cached=True)
        model = gnn.ARGA(encoder, gnn.MLP([self.width, 64, 1], norm=None))
        # A critic that learns as fast as the encoder drowns out the links.
        critic = torch.optim.Adam(model.discriminator.parameters(), self.lr / 10)

        def loss() -> Tensor:
            z = model.encode(x, edges)
            critic.zero_grad()
            model.discriminator_loss(z).backward()
            critic.step()
            return _contrast(z, edges) + 0.1 * model.reg_loss(z)

        self._descend(loss, x, *encoder.parameters())
        return encoder(x, edges)


class DDGCN(_Network):
    """Our reading of the dual-dropout GCN (Cai et al., 2020), which the slides only name.

    One GCN sees the graph twice, once with nodes dropped and once with edges dropped. Each view
    must predict the links, and the two must agree.
    """

    def _fit(self, graph: Graph, rng: Generator) -> Tensor:
        x, edges = self._table(graph), graph.edge_index
        model = gnn.GCN(self.width, self.width, num_layers=2)

        def loss() -> Tensor:
            one = model(x, dropout_node(edges, 0.2, len(graph))[0])
            other = model(x, dropout_edge(edges, 0.4, force_undirected=True)[0])
            return _contrast(one, edges) + _contrast(other, edges) + F.mse_loss(one, other)

        self._descend(loss, x, *model.parameters())
        return model(x, edges)


class SDNE(_Network):
    """An autoencoder of adjacency rows that keeps linked nodes' codes close (Wang et al., 2016).

    Attributes:
        emphasis: How much more a missed link costs than a false one, beta.
        closeness: Weight of the distance between linked nodes, alpha.
    """

    most_nodes: ClassVar[int] = 20_000

    steps: PositiveInt = 300
    lr: PositiveFloat = 0.002
    emphasis: PositiveFloat = 10.0
    closeness: PositiveFloat = 0.2

    def _fit(self, graph: Graph, rng: Generator) -> Tensor:
        sizes, links = [len(graph), 2 * self.width, self.width], graph.adjacency
        encoder, decoder = gnn.MLP(sizes, norm=None), gnn.MLP(sizes[::-1], norm=None)
        edges = np.stack(links.nonzero())

        def rows(nodes: np.ndarray) -> Tensor:
            return torch.from_numpy(links[nodes].toarray())

        def loss() -> Tensor:
            given = rows(edges[:, rng.integers(edges.shape[1], size=128)].ravel())
            codes = encoder(given)
            errors = (decoder(codes).sigmoid() - given) * (1 + (self.emphasis - 1) * given)
            return (
                errors.square().sum() + self.closeness * torch.sub(*codes.chunk(2)).square().sum()
            )

        self._descend(loss, *encoder.parameters(), *decoder.parameters())
        with torch.no_grad():
            parts = np.array_split(np.arange(len(graph)), 1 + len(graph) // 1024)
            return torch.cat([encoder(rows(part)) for part in parts])


def _contrast(z: Tensor, pairs: Tensor) -> Tensor:
    """The skip-gram loss on a sample of ``[2, pairs]`` nodes, each against a few random nodes."""
    one, other = F.embedding(pairs[:, torch.randint(pairs.shape[1], (_PAIRS,))], z)
    noise = F.embedding(torch.randint(len(z), (_NOISE, _PAIRS)), z)
    return F.softplus(-(one * other).sum(-1)).mean() + F.softplus((one * noise).sum(-1)).mean()
