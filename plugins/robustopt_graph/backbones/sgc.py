"""The simplified graph convolution backbone (Wu et al., 2019)."""

from typing import Literal

import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from robustopt_graph.backbones.propagated import Encoder, Propagated
from robustopt_graph.propagation import Step
from robustopt_io import Graph, Matrix


class SGC(Propagated):
    """``S^hops X``, computed once, under linear layers; ``S = D^-1/2 (A + I) D^-1/2``.

    Propagation makes the features dense, so it holds nodes × features numbers.

    Attributes:
        hops: Rounds of propagation.
        hidden: Width of the layer between the inputs and the outputs; None for a single layer.
        normalize: ``"centred"`` takes the mean from the propagated features and scales each node
            to unit length. ``"rows"`` is Meta-GNN's choice: raw features that sum to one.
    """

    hops: NonNegativeInt = 2
    hidden: PositiveInt | None = 16
    normalize: Literal["centred", "rows"] = "centred"

    def floats(self, graph: Graph) -> int:
        return 3 * len(graph) * graph.width

    def encoder(self, graph: Graph, x: Matrix, step: Step) -> Encoder:
        return self._encode

    def build(self, inputs: Tensor, outputs: int) -> nn.Module:
        if self.hidden is None:
            return nn.Linear(inputs.shape[1], outputs)
        return nn.Sequential(
            nn.Linear(inputs.shape[1], self.hidden), nn.Linear(self.hidden, outputs)
        )

    def _encode(self, x: Tensor, step: Step) -> Tensor:
        x = F.normalize(x.to_dense(), p=1 if self.normalize == "rows" else 2)
        for _ in range(self.hops):
            x = step(x)
        return x if self.normalize == "rows" else F.normalize(x - x.mean(0))
