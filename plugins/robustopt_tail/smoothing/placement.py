"""Places a tail or a newcomer where its neighbours and its features say that it belongs."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from robustopt_tail import neighbours
from robustopt_tail.features import OWN_SHARE
from robustopt_tail.geometry import lengths, unit
from robustopt_tail.origin import remembers_links
from robustopt_tail.problem import Problem
from robustopt_tail.smoothing import estimate

_OWN = 0.3
"""The weight of a tail's own direction, beside 1 for what its neighbours say."""

_FLAT, _STEEP = 0.1, 0.7
"""The slopes at which tails begin to move, and move all the way."""
_BUILT_IN, _CHANCE = 0.3, 1.5
"""The slope that comes from making vectors of the links, and that which one head has by chance."""


@dataclass(frozen=True, eq=False)
class Smoothing:
    """The repair for classification. Vectors are centred, and heads have a mean length of 1.

    Attributes:
        views: What each node tells its neighbours: its smoothed and restored vector.
        weights: How much each node counts as a neighbour.
        base: The given vectors.
        reach: The least length of a node that moves all the way.
        slope: The whole graph's; see `estimate.slopes`.
        move: The share of the way that each node moves if it is a tail, or one for all.
        feature_weight: The weight of what features predict, beside 1 for the links.
        predicted: That prediction for each node, if there are features.
        ceiling: The length of the heads near each node, or one limit for all.
    """

    views: np.ndarray
    weights: np.ndarray
    base: np.ndarray
    reach: float
    slope: float
    move: np.ndarray | float
    feature_weight: float = 0.0
    predicted: np.ndarray | None = None
    ceiling: np.ndarray | float = np.inf

    @classmethod
    def fit(
        cls, standard: Problem, predicted: np.ndarray | None, weight: float, reach: float | None
    ) -> tuple["Smoothing", np.ndarray]:
        """Return the repair, and where it puts the tails at a move of 1."""
        heads, tails, z = standard.heads, standard.tails, estimate.smoothed(standard)
        around = neighbours.product(neighbours.spreading(standard.links), z)
        views = estimate.restored(z, around[heads], standard.x[heads])
        reach = reach or max(0.6 / max(float(lengths(around).mean()), 0.48), 0.7)
        slope, nearby = estimate.slopes(standard)
        # Most links end at a head, so the heads are the independent samples of the slope.
        flat = max(
            _FLAT, _CHANCE / max(len(heads), 9) ** 0.5, _BUILT_IN * remembers_links(standard)
        )
        # A slope from a few nodes is noisy, so it may hold a tail back, but not push it on.
        move = np.clip((nearby.clip(max=slope) - flat) / (_STEEP - flat), 0, 1)
        weights = neighbours.hub_weights(standard.links)
        ceiling = estimate.head_lengths(standard)
        found = cls(views, weights, standard.x, reach, slope, move, weight, predicted, ceiling)
        rows = standard.links[tails]
        return found, found._placed(
            rows, standard.x[tails], None if predicted is None else predicted[tails]
        )

    def moves(self, nodes: np.ndarray) -> np.ndarray:
        """Return the share of the way that each of these nodes moves."""
        return np.broadcast_to(self.move, len(self.base))[nodes]

    def newcomer(self, row: sp.csr_array, featured: np.ndarray | None) -> np.ndarray:
        """Place a row of links. ``featured`` is `FeatureMap.linked` of the newcomer's features."""
        predicted = None
        if self.predicted is not None:
            predicted = (1 - OWN_SHARE) * (neighbours.averaging(row, self.weights) @ self.predicted)
            predicted = predicted if featured is None else predicted + OWN_SHARE * featured
        return self._placed(row, np.zeros_like(self.base[:1]), predicted)

    def _placed(
        self, rows: sp.csr_array, own: np.ndarray, predicted: np.ndarray | None
    ) -> np.ndarray:
        """Return ``unit(unit(unit(W views) + 0.3 own) + w predicted)``, at the neighbours' length.

        That is the length of their mean, but at most the ceiling, and then at least the reach.
        """
        found = unit(unit(neighbours.averaging(rows, self.weights) @ self.views) + _OWN * unit(own))
        if predicted is not None:
            found = unit(found + self.feature_weight * unit(predicted))
        average = neighbours.averaging(rows)
        ceiling = average @ np.broadcast_to(self.ceiling, len(self.base))
        return found * np.minimum(lengths(average @ self.base), ceiling[:, None]).clip(self.reach)
