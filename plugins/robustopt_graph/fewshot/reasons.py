"""Says why a node got its label."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt_graph.fewshot import experts
from robustopt_graph.fewshot.panel import EXPERTS
from robustopt_graph.fewshot.spaces import Spaces

_SHOWN, _CANDIDATES = 3, 2000
_EVIDENCE = np.array(["the neighbours' features", "features", "links", "features and links"])


class Reasons(NamedTuple):
    """For each query, the positions of the examples that weigh most, and what decided."""

    examples: list[np.ndarray]
    evidence: np.ndarray


def reasons(
    spaces: Spaces,
    z: Tensor,
    task: tuple[np.ndarray, np.ndarray],
    queries: np.ndarray,
    labels: np.ndarray,
    scores: Tensor,
    weights: Tensor,
) -> Reasons:
    """Explain the labels of some queries, from the experts' scores and weights.

    Features or links count as evidence if their own experts would choose the label alone. An
    example weighs by its likeness to the query in what each expert reads, times that one's weight.
    """
    weight = dict(zip(EXPERTS, weights.clamp_min(0).tolist(), strict=True))

    def chooses(*names: str) -> np.ndarray:
        own = scores @ torch.tensor([weight[name] * (name in names) for name in EXPERTS])
        return ((own.argmax(1).numpy() == labels) & (own.amax(1) > 0).numpy()).astype(int)

    kinds = chooses("ridge on own") + 2 * chooses("spreading", "votes")
    nodes, y = task
    likenesses = [
        (weight["means"] + weight["ridge on embeddings"], z),
        (weight["ridge on own"] + weight["ridge on neighbours"], spaces.own),
        (weight["ridge on all"], spaces.near),
    ]
    found: list[np.ndarray] = [nodes[:0]] * len(queries)
    for label in np.unique(labels):
        (asked,), given = np.nonzero(labels == label), nodes[y == label]
        linked = spaces.links[queries[asked]][:, given].sum(0) > 0
        given = given[np.lexsort((spaces.order[given], ~linked))[:_CANDIDATES]]
        steps = [spaces.links[part].sign() for part in (queries[asked], given)]
        common = (steps[0] @ steps[1].T).toarray() / np.sqrt(
            np.outer(*(s.sum(1) for s in steps)) + 1
        )
        total = (weight["spreading"] + weight["votes"]) * (common + steps[0][:, given].toarray())
        for share, space in likenesses:
            here, there = (
                F.normalize(experts.rows([space], part)) for part in (queries[asked], given)
            )
            total += share * (here @ there.T).numpy()
        for place, best in zip(asked, given[np.argsort(-total, 1)[:, :_SHOWN]], strict=True):
            found[place] = best
    return Reasons(found, _EVIDENCE[kinds if spaces.has_features else np.full(len(queries), 2)])
