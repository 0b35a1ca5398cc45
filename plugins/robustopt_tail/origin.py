"""Tells what the given vectors were made from, since they agree with that whatever it is worth."""

import numpy as np
from sklearn.linear_model import RidgeCV

from robustopt_tail import neighbours
from robustopt_tail.geometry import unit
from robustopt_tail.problem import Problem

_REMEMBERED, _REPEATED, _SAMPLE = 0.45, 0.5, 1000


def remembers_links(problem: Problem) -> bool:
    """Tell whether the vectors were made from these links, so that none can be held out of them.

    Such vectors are nearly a linear function of their neighbours' mean. The test is whether that
    mean's direction explains 45% of the variance of the least linked nodes' directions, as it is
    or through a ridge regression, left out one by one.
    """
    nodes = np.flatnonzero((problem.degree > 0) & ~problem.guessed)
    nodes = nodes[np.argsort(problem.degree[nodes], kind="stable")]
    nodes = nodes[: max(len(problem.tails), _SAMPLE // 2)]
    nodes = nodes[:: 1 + len(nodes) // (2 * _SAMPLE)]
    if len(nodes) < 3:
        return False
    own = unit(problem.x[nodes])
    mean = unit(neighbours.averaging(problem.links[nodes]) @ problem.x)
    own, mean = own - own.mean(0), mean - mean.mean(0)
    ridge = RidgeCV(np.logspace(-3, 1, 5)).fit(mean.astype(float), own)
    error = min(-ridge.best_score_, np.square(own - mean).mean())
    return bool(error < (1 - _REMEMBERED) * np.square(own).mean())


def repeats_features(standard: Problem, reduced: np.ndarray) -> bool:
    """Tell whether the vectors were made from these reduced features, which then add nothing.

    The test is whether the cosines between nodes correlate by 0.5 in the two spaces. They must
    still do so without each node's neighbours' mean, or any two spaces that show the classes would.
    """
    nodes = np.flatnonzero(standard.known)
    nodes = nodes[:: 1 + len(nodes) // _SAMPLE]
    if len(nodes) < 3:
        return False
    pairs, around = np.triu_indices(len(nodes), 1), neighbours.averaging(standard.links[nodes])

    def agree(*spaces: np.ndarray) -> bool:
        cosines = np.stack([(x @ x.T)[pairs] for x in map(unit, spaces)])
        first, second = unit(cosines - cosines.mean(1, keepdims=True))
        return bool(first @ second > _REPEATED)

    both = standard.x, reduced
    centred, left = (x[nodes] - x.mean(0) for x in both), (x[nodes] - around @ x for x in both)
    return agree(*centred) and agree(*left)
