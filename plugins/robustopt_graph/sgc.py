"""The simplified graph convolution backbone (Wu et al., 2019)."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import robustopt as ro


class SGC(ro.Settings):
    """``S^hops X``, computed once, under linear layers; ``S = D^-1/2 (A + I) D^-1/2``.

    Attributes:
        hops: Rounds of propagation.
        hidden: Width of the layer between the inputs and the outputs; None for a single layer.
        normalize: ``"centred"`` takes the mean from the propagated features and scales each node
            to unit length. ``"rows"`` is Meta-GNN's choice: raw features that sum to one.
    """

    hops: NonNegativeInt = 2
    hidden: PositiveInt | None = 16
    normalize: Literal["centred", "rows"] = "centred"

    def prepare(self, data: Data) -> Tensor:
        x = data.x.float()
        if not x.isfinite().all():
            node = int((~x.isfinite()).any(1).nonzero()[0])
            raise ValueError(f"The features of node {node} hold NaN or infinite values.")
        x = F.normalize(x, p=1 if self.normalize == "rows" else 2)
        edges, weights = gcn_norm(data.edge_index, num_nodes=len(x))
        step = torch.sparse_coo_tensor(
            edges.flip(0), weights, (len(x), len(x)), check_invariants=True
        )
        for _ in range(self.hops):
            x = step @ x
        return x if self.normalize == "rows" else F.normalize(x - x.mean(0))

    def build(self, inputs: Tensor, outputs: int) -> nn.Module:
        if self.hidden is None:
            return nn.Linear(inputs.shape[1], outputs)
        return nn.Sequential(
            nn.Linear(inputs.shape[1], self.hidden), nn.Linear(self.hidden, outputs)
        )
