"""Chooses how far tails turn, on held-out links where such links can tell."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.random import Generator

from robustopt_tail import neighbours
from robustopt_tail.evaluation.links import HeldOutLinks
from robustopt_tail.geometry import lengths, unit
from robustopt_tail.origin import remembers_links
from robustopt_tail.problem import Problem, Similarity
from robustopt_tail.promises import Promises
from robustopt_tail.ranking.ascent import Ranking
from robustopt_tail.ranking.closure import closure
from robustopt_tail.smoothing.estimate import slopes

UNTOUCHED, MEAN, USUAL = "untouched", "neighbour mean", "mostly turned"

_MIXES = {
    USUAL: (0.3, 0.15, 1.0),
    "turned": (0.0, 0.0, 1.0),
    "half turned": (1.0, 0.0, 1.0),
    "slightly turned": (3.0, 0.0, 1.0),
    "turned and averaged": (0.3, 1.0, 1.0),
    "half averaged": (1.0, 1.0, 0.0),
}
"""The weights of three directions: the tail's own, its neighbours' mean, and the turned one."""

_FEWEST_LINKS, _SAMPLE, _SMOOTH = 50, 1000, 0.9
_MOST_PAIRS = 5 * 10**7
"""Queries times nodes in the scoring of one candidate."""


def candidate(name: str, problem: Problem, turned: np.ndarray, promises: Promises) -> np.ndarray:
    """Return the tails' vectors under one candidate.

    A mix is no longer than the tail was or its neighbours' mean is, since a long tail would crowd
    into other nodes' best dot products.
    """
    own = problem.x[problem.tails]
    mean = neighbours.averaging(problem.links[problem.tails]) @ problem.x
    if name == UNTOUCHED:
        return own
    if name == MEAN:
        return promises.kept(mean, own)
    first, second, third = _MIXES[name]
    shorter, longer = np.sort([lengths(own), lengths(mean)], axis=0)
    mix = unit(first * unit(own) + second * unit(mean) + third * turned)
    return promises.kept(mix * np.where(shorter > 0, shorter, longer), own)


def choose(
    problem: Problem, turned: np.ndarray, similarity: Similarity, promises: Promises, rng: Generator
) -> tuple[str, int]:
    """Return the best candidate, and the number of held-out links that chose it.

    The best has the largest sum of its mean and its least lead, in hits@10, recall@20 and MRR,
    over the better of the untouched vectors and their neighbours' mean. With too few links to
    spare the choice is `USUAL`, and for vectors that remember them `_harmless`, both on no links.
    """
    spare = (problem.degree >= 2) & (problem.degree <= problem.max_degree + 1)
    if spare.sum() < _FEWEST_LINKS:
        return USUAL, 0
    if remembers_links(problem):
        return _harmless(problem, turned, similarity, promises, rng), 0
    try:
        held = HeldOutLinks.of(problem.graph, rng, problem.max_degree)
    except ValueError:
        return USUAL, 0
    if len(held.queries) < _FEWEST_LINKS:
        return USUAL, 0
    some = slice(max(_MOST_PAIRS // len(problem.x), _SAMPLE // 2))
    held = HeldOutLinks(held.graph, held.queries[some], held.answers[some], held.rivals[:, some])
    rest = replace(problem, links=held.graph.adjacency)
    # The given turn has seen the held-out links, so the candidates use one that has not.
    blind, names = Ranking.fit(rest, similarity, rng)[1], [UNTOUCHED, MEAN, *_MIXES]
    scores = pd.DataFrame(
        held.score(rest.with_tails(candidate(name, rest, blind, promises)), similarity)
        for name in names
    )[["hits@10", "recall@20", "MRR"]]
    leads = scores - scores[:2].max()
    return names[(leads.mean(axis=1) + leads.min(axis=1)).argmax()], len(held.queries)


def _harmless(
    problem: Problem, turned: np.ndarray, similarity: Similarity, promises: Promises, rng: Generator
) -> str:
    """Return the farthest turn that costs at most a point of `closure`.

    Vectors that were trained on walks already lie at their neighbours' mean, and a turn only
    repeats that training. For those it must gain a point.
    """
    queries = problem.tails[problem.known[problem.tails]]
    queries = rng.permutation(queries)[: min(_SAMPLE, max(_MOST_PAIRS // len(problem.x), 100))]
    # Between users and items there are no triangles.
    if len(queries) < _FEWEST_LINKS or neighbours.sides(problem.links).any():
        return USUAL
    is_smooth = slopes(problem.standardised()[0])[0] > _SMOOTH
    least = closure(problem, problem.x, queries, similarity) + (1 if is_smooth else -1)
    for name in USUAL, "half turned", "slightly turned":
        x = problem.with_tails(candidate(name, problem, turned, promises))
        if closure(problem, x, queries, similarity) >= least:
            return name
    return UNTOUCHED
