"""The default backbone: label-free views of each node, and a small prior that mixes them."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from robustopt_graph.backbones.agreement import WIDE, WIDTH, Agreement, reducer
from robustopt_graph.backbones.contrast import contrast
from robustopt_graph.backbones.propagated import Propagated
from robustopt_graph.defence import Defence
from robustopt_graph.propagation import Step, hops
from robustopt_graph.prototypes import Prototypes
from robustopt_graph.reduction import Reduction, levelled
from robustopt_io import Graph, Matrix

DEPTHS = 0, 2, 16
_VIEWS = len(DEPTHS) + 2
OF_ELEVEN = [0, 2, 5, 6, 7]
"""The rows of a stored mixer of eleven views that weigh today's five."""


class HopMix(Propagated):
    """Gives each node five views of 32 numbers, and meta-learns how to mix them.

    Three are hops 0, 2 and 16 of the feature directions that neighbours share, over edges that
    count less where their ends' features disagree; see `Agreement`. One is the node's own
    features. One is hop 2 of an encoder that is trained on tasks without labels; see `contrast`.

    Attributes:
        defence: The numbers of a `Defence`; by default, those that are shipped.
    """

    # Stored runs are matched by the repr, and their check of the data covers this setting.
    defence: dict[str, Any] | None = Field(default=None, repr=False)

    def floats(self, graph: Graph) -> int:
        per_node = 2 * min(graph.width, WIDE) + 2 * _VIEWS * WIDTH
        return per_node * len(graph) + 14 * graph.adjacency.nnz

    def encoder(self, graph: Graph, x: Matrix, step: Step) -> "Views":
        return Views(graph, x, Defence.of(self.defence))

    def build(self, inputs: Tensor, outputs: int) -> Prototypes:
        return Prototypes(Mixer(), 3 * WIDTH + 1, outputs)


class Views:
    """The encoder of `HopMix`, fitted to one graph."""

    def __init__(self, graph: Graph, x: Matrix, defence: Defence) -> None:
        self._graph, self._defence = graph, defence
        self._reduce = reduce = reducer(graph, x, defence)
        self._contrast = contrast(graph, x, reduce) if isinstance(reduce, Reduction) else None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.stacked(x, self.agreement(x, step))

    def agreement(self, x: Tensor, step: Step) -> Agreement:
        return Agreement(self._graph, x, step, self._reduce, self._defence)

    def stacked(self, x: Tensor, agreement: Agreement) -> Tensor:
        """Return ``[nodes, views, 32]``."""
        views = self._views(x, agreement)
        return torch.stack([F.pad(view, (0, WIDTH - view.shape[1])) for view in views], 1)

    def _views(self, x: Tensor, agreement: Agreement) -> Iterator[Tensor]:
        # Where links say nothing of the features, propagation only adds noise.
        trust, spread = min(max((agreement.linked - 0.05) / 0.15, 0.02), 1), agreement.spread
        for depth, hop in enumerate(hops(spread, agreement.shared, DEPTHS[-1])):
            if depth in DEPTHS:
                yield trust * (hop - hop.mean(0))
        yield (1.1 - trust) * agreement.leading
        if self._contrast is None:
            yield agreement.shared[:, :0]
        else:
            hop = spread(spread(levelled(self._contrast(x))))
            yield trust * (hop - hop.mean(0))


class Mixer(nn.Module):
    """Weighs each view, and tilts it towards its leading or its trailing directions."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(_VIEWS, 1))
        self.tilt = nn.Parameter(torch.zeros(_VIEWS, 1))
        self.lift = nn.Parameter(torch.tensor(0.1))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if state.pop(f"{prefix}likeness", None) is not None:
            state |= {prefix + name: state[prefix + name][OF_ELEVEN] for name in ("gain", "tilt")}
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, views: Tensor) -> Tensor:
        spread, others = (views * weights(self.gain, self.tilt)).split(len(DEPTHS), -2)
        # One constant coordinate lets the cosine tell a short vector from a long one.
        lift = self.lift.expand(*views.shape[:-2], 1)
        return torch.cat([spread.sum(-2), others.flatten(-2), lift], -1)


def weights(gain: Tensor, tilt: Tensor) -> Tensor:
    """Return ``exp(gain) (rank / 4)^(tilt / 2)``, for each view and each of its directions."""
    rank = torch.arange(1, WIDTH + 1, device=gain.device, dtype=gain.dtype)
    return (gain + tilt * (rank / 4).log() / 2).exp()
