"""The default regressor: attention over a node's neighbours."""

import torch
from torch import Tensor, nn

from robustopt_tail.default.context import HUB_DISCOUNT, TRAITS


class Pooling(nn.Module):
    """Predict a node's direction as a weighted sum of its neighbours' base and smoothed vectors.

    The weights come from the neighbours' traits and never from their coordinates, so there are
    few parameters to overfit. Untrained, it is one more sweep of the smoothing.
    """

    def __init__(self, hidden: int = 16) -> None:
        super().__init__()
        self.correction = nn.Sequential(nn.Linear(TRAITS + 2, hidden), nn.Tanh())
        self.head = nn.Linear(hidden, 2)
        with torch.no_grad():
            self.head.weight.zero_()
            self.head.bias.copy_(torch.tensor([-2.0, 0.0]))

    def forward(self, views: Tensor, traits: Tensor) -> Tensor:
        """Map ``[..., neighbours, 2, width]`` and ``[..., neighbours, traits]`` to unit vectors."""
        scores = self.head(self.correction(traits)) - HUB_DISCOUNT * traits[..., 1:2]
        # Padding is zero, so the weight that it takes only changes the length, which is dropped.
        weights = scores.flatten(-2).softmax(-1)
        pooled = (weights[..., None] * views.flatten(-3, -2)).sum(-2)
        return pooled * (pooled.square().sum(-1, keepdim=True) + 1e-10).rsqrt()
