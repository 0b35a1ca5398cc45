"""The default method: its settings, what it decides, and what it keeps for newcomers."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp
from pydantic import PositiveFloat

import robustopt as ro
from robustopt_tail.features import FeatureMap
from robustopt_tail.geometry import unit
from robustopt_tail.problem import Problem, Similarity
from robustopt_tail.promises import Promises
from robustopt_tail.ranking import choice
from robustopt_tail.ranking.ascent import Ranking
from robustopt_tail.smoothing.placement import Smoothing

Objective = Literal["classification", "links"]


class Repair(ro.Settings):
    """The default method. It decides without labels how far tails move, down to not at all.

    Attributes:
        objective: ``"classification"`` smooths; ``"links"`` turns tails towards likely links.
        similarity: How links will be ranked, by ``"cosine"`` or by ``"dot"`` product.
        reach: For classification, a moved tail's least distance from the heads' centre, relative
            to the heads' own. Nearer, a classifier falls back on the commonest class. By default
            it is 0.7 where smoothing keeps most of a vector's length, and up to 1.25 elsewhere.
    """

    objective: Objective = "classification"
    similarity: Similarity = "cosine"
    reach: PositiveFloat | None = None

    def __call__(self, problem: Problem, seed: int = 0) -> np.ndarray:
        return self.fit(problem, seed)[1]

    def fit(self, problem: Problem, seed: int) -> tuple["Fitted", np.ndarray]:
        """Return what is needed to place a newcomer, and the tails' new vectors."""
        if self.similarity == "dot" and self.objective != "links":
            raise ValueError("The similarity 'dot' ranks links, so it needs the objective 'links'.")
        standard, centre, radius = problem.standardised()
        promises, own = Promises.of(problem.x[problem.known]), problem.x[problem.tails]
        featured = problem.features is not None
        features, predicted = FeatureMap.fit(standard, seed) if featured else (None, None)
        stand_in = ~problem.known[problem.tails, None]
        decision: dict[str, Any] = {"objective": self.objective}
        model: Smoothing | Ranking
        if self.objective == "classification":
            weight = 0.0 if features is None else features.weight
            model, placed = Smoothing.fit(standard, predicted, weight, self.reach)
            moves = model.moves(problem.tails)
            move = np.where(stand_in, 1, moves[:, None])
            tails = promises.kept(move * (centre + radius * placed) + (1 - move) * own, own)
            tails = np.where(move > 0, tails, own)
            decision |= {
                "move": round(float(moves.sum()) / max(len(moves), 1), 3),
                "stay": int((move == 0).sum()),
                "slope": round(model.slope, 3),
                "feature_weight": round(model.feature_weight, 3),
            }
        else:
            rng = np.random.default_rng(seed)
            model, turned = Ranking.fit(problem, self.similarity, rng)
            chosen, links = choice.choose(problem, turned, self.similarity, promises, rng)
            tails = choice.candidate(chosen, problem, turned, promises)
            tails = np.where(stand_in, promises.kept(tails, own), tails)
            decision |= {"similarity": self.similarity, "chosen": chosen, "held_out_links": links}
        return Fitted(model, features, centre, radius, promises, decision), tails


@dataclass(frozen=True, eq=False)
class Fitted:
    """What `Repair` has learned from one graph.

    Attributes:
        model: Places a node by its links.
        features: Places a node by its features, if any were given.
        centre: The mean of the heads' vectors.
        radius: Their mean distance from it.
        promises: What every vector must keep.
        decision: What was decided, as plain values.
    """

    model: Smoothing | Ranking
    features: FeatureMap | None
    centre: np.ndarray
    radius: float
    promises: Promises
    decision: dict[str, Any]

    def from_features(self, rows: np.ndarray | sp.csr_array) -> np.ndarray:
        """Return a vector for each row of features, of a node that has no link."""
        assert self.features is not None
        found = self.centre + self.radius * unit(self.features.reduced(rows) @ self.features.alone)
        if isinstance(self.model, Ranking):
            found = self.model.length * unit(found)
        return self.promises.kept(found, self.centre[None])

    def from_links(self, row: sp.csr_array, features: np.ndarray | None) -> np.ndarray:
        """Return the vector for one row of links, and perhaps one of features.

        What the features predict by themselves stands in for the vector that a tail has.
        """
        own = linked = None
        if features is not None and self.features is not None:
            own = self.from_features(features)
            linked = self.features.reduced(features) @ self.features.linked
        if isinstance(self.model, Ranking):
            found, move = self.model.length * self.model.newcomer(row).astype(float), 0.75
        else:
            found = self.centre + self.radius * self.model.newcomer(row, linked)
            move = float(self.model.moves(row.indices).mean())
        found = found if own is None else move * found + (1 - move) * own
        return self.promises.kept(found, self.centre[None])

    def describe(self) -> str:
        """Say in a sentence what was decided."""
        said = self.decision
        if said["objective"] == "classification":
            amount = "do not move"
            if said["move"]:
                amount = f"move {said['move']:.0%} of the way on average"
                amount += f", and {said['stay']} not at all" if said.get("stay") else ""
            text = f"Tails {amount}: their slope on neighbours is {said['slope']:.2f}."
            if self.features is not None and said["move"]:
                text += f" Features weigh {said['feature_weight']:.1f}, beside 1 for links."
            return text
        if said["chosen"] == choice.UNTOUCHED:
            return f"Tails do not move: no turn showed a gain for {said['similarity']} ranking."
        reason = (
            f"the best candidate on {said['held_out_links']} held-out links"
            if said["held_out_links"]
            else "on no held-out links, as the vectors remember them or there are too few"
        )
        return f"Tails for {said['similarity']} ranking: {said['chosen']}, {reason}."
