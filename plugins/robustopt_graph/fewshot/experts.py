"""Simple classifiers, each of which is the best on some graphs.

Each takes examples and their classes 0, 1, ..., and returns a function that gives the scores
``[queries, classes]`` of any nodes.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustopt_graph.fewshot.spaces import Spaces
from robustopt_graph.prototypes import Prototypes

Scores = Callable[[np.ndarray], Tensor]

MOST_CELLS, _SHORTEST_CODE = 2**26, 32
"""The most numbers that spread through the graph, and the fewest for each node."""
MOST_EXAMPLES = 20_000
_STEPS, _DECAY = 20, 0.95
_TREES, _TREE_COLUMNS, TREE_CLASSES = 40, 24, 100


def means(spaces: Spaces, z: Tensor, nodes: np.ndarray, y: np.ndarray) -> Scores:
    """The cosine to each class's mean, as `Prototypes` finds it."""
    nodes, y = thinned(spaces, nodes, y)
    head = Prototypes(nn.Identity(), z.shape[1], y.max() + 1).solve(z[nodes], torch.from_numpy(y))
    return _levelled(spaces, lambda queries: z[queries] @ head.T)


def ridge(spaces: Spaces, parts: Sequence[Tensor], nodes: np.ndarray, y: np.ndarray) -> Scores:
    """``argmin_W sum_i v_i |(x_i - m) W - e_(y_i)|^2 + |W|^2``, where classes weigh alike.

    It is solved here, because scikit-learn's checks of the input take longer than the few
    examples of an episode do.
    """
    nodes, y = thinned(spaces, nodes, y)
    counts = np.bincount(y)
    root = torch.from_numpy(np.sqrt(counts.mean() / counts[y])).float()[:, None]
    x = rows(parts, nodes)
    centre = (root.square() * x).mean(0)
    x, targets = root * (x - centre), root * F.one_hot(torch.from_numpy(y))
    dual = len(x) < x.shape[1]
    gram = (x @ x.T if dual else x.T @ x).double()
    gram.diagonal().add_(1)
    solved = torch.linalg.solve(gram, (targets if dual else x.T @ targets).double()).float()
    weights = x.T @ solved if dual else solved
    return _levelled(spaces, lambda queries: (rows(parts, queries) - centre) @ weights)


def spreading(spaces: Spaces, nodes: np.ndarray, y: np.ndarray) -> Scores:
    """Label propagation: the logarithm of ``sum_t (0.95 S)^t Y``.

    It is centred for each class on the nodes that it reaches, or else the class whose
    examples lie nearest a hub would take them all. If a column for each class is too much,
    shorter random codes of the classes spread instead.
    """
    seeds, width = _one_hot(spaces, nodes, y), max(MOST_CELLS // len(spaces), _SHORTEST_CODE)
    codes = None
    if seeds.shape[1] > width:
        rng = torch.Generator().manual_seed(0)
        codes = F.normalize(torch.randn(seeds.shape[1], width, generator=rng, dtype=torch.float32))
    start = torch.from_numpy(seeds.toarray() if codes is None else seeds @ codes.numpy())
    heat = diffused(spaces, start, _DECAY, _STEPS)

    def reaching(queries: np.ndarray) -> Tensor:
        return heat[queries] if codes is None else (heat[queries] @ codes.T).relu()

    sample = reaching(spaces.references)
    # Under the floor lies the far edge of the spread, or the noise of the codes.
    floor = 1e-4 * heat.mean(0) if codes is None else 5 * sample.mean() + 1e-20
    reached = sample[sample.sum(1) > 0]
    centre = (reached + floor).log().sum(0) / max(len(reached), 1)

    def logs(queries: np.ndarray) -> Tensor:
        found = reaching(queries)
        return ((found + floor).log() - centre) * (found.sum(1, True) > 0)

    return _levelled(spaces, logs)


def votes(spaces: Spaces, nodes: np.ndarray, y: np.ndarray) -> Scores:
    """What the neighbours' labels imply, whether links follow the classes or cross them.

    With ``V = A Y``, it is ``V log(M / m)`` over the root of the votes' number. ``M`` holds
    the share of each class among the labelled neighbours of each class, drawn towards their mean
    ``m``. Neighbours of each direction and sign have an ``M`` of their own.
    """
    seeds = _one_hot(spaces, nodes, y)
    parts = [_votes(links, seeds) for links in spaces.relations]
    return lambda queries: torch.stack([part(queries) for part in parts]).sum(0)


def _votes(links: sp.csr_array, seeds: sp.csr_array) -> Scores:
    first = sp.csr_array(links @ seeds)
    pairs = torch.from_numpy((seeds.T.tocsr() @ first).toarray())
    usual = F.normalize(pairs.sum(0) + 1, p=1, dim=0)
    mixing = (F.normalize(pairs + 20 * usual, p=1) / usual).log()

    def implied(queries: np.ndarray) -> Tensor:
        found = first[queries]
        return torch.from_numpy(found @ mixing.T.numpy() / np.sqrt(1 + found.sum(1))[:, None])

    return implied


def trees(spaces: Spaces, nodes: np.ndarray, y: np.ndarray) -> tuple[Scores, Scores]:
    """Extremely randomised trees on a node's columns, its neighbours' means and its degree.

    They fade in between 10 and 30 examples. The second function scores the examples out of bag,
    which spares a forest for each fold.
    """
    from sklearn.ensemble import ExtraTreesClassifier

    ways, voice = int(y.max()) + 1, min((len(y) - 10) / 20, 1)
    if voice <= 0 or ways > TREE_CLASSES:
        return _silent(ways), _silent(ways)
    rows = partial(tree_columns, spaces)
    nodes, y = thinned(spaces, nodes, y)
    counts, x, leaf = np.bincount(y), rows(nodes), 1 + len(y) // 2500
    forest = ExtraTreesClassifier(
        _TREES, min_samples_leaf=leaf, max_features=0.3, bootstrap=True, random_state=0
    ).fit(x, y)
    total, times = np.zeros((len(y), ways)), np.zeros((len(y), 1))
    for tree, drawn in zip(forest.estimators_, forest.estimators_samples_, strict=True):
        unseen = np.bincount(drawn, minlength=len(y))[:, None] == 0
        total, times = total + unseen * tree.predict_proba(x, check_input=False), times + unseen

    def odds(chances: np.ndarray) -> Tensor:
        return voice * torch.from_numpy(np.log(chances * len(y) / counts + 0.1)).float()

    def out_of_bag(queries: np.ndarray) -> Tensor:
        at = pd.Index(nodes).get_indexer(queries)
        chances = total[at] / times[at].clip(1)
        if (at < 0).any():
            chances[at < 0] = forest.predict_proba(rows(queries[at < 0]))
        return odds(chances)

    return lambda queries: odds(forest.predict_proba(rows(queries))), out_of_bag


def tree_columns(spaces: Spaces, nodes: np.ndarray) -> np.ndarray:
    width = None if spaces.narrow else _TREE_COLUMNS
    parts = spaces.own[nodes, :width], spaces.mean[nodes, :width], spaces.degree[nodes]
    return torch.cat([*parts, spaces.far[nodes, : _TREE_COLUMNS // 2]], 1).numpy()


def rows(parts: Sequence[Tensor], nodes: np.ndarray) -> Tensor:
    return torch.cat([part[nodes] for part in parts], 1).float()


def diffused(spaces: Spaces, start: Tensor, decay: float, steps: int) -> Tensor:
    """Return ``sum_t (decay S)^t start``."""
    heat = start
    for _ in range(steps):
        heat = torch.add(start, spaces.spread(heat), alpha=decay)
    return heat


def ranks(spaces: Spaces, nodes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each example's rank within its class, in the graph's fixed random order."""
    order, counts = np.lexsort((spaces.order[nodes], y)), np.bincount(y)
    found = np.empty(len(y), int)
    found[order] = np.arange(len(y)) - (counts.cumsum() - counts).repeat(counts)
    return found


def thinned(spaces: Spaces, nodes: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keep a share of very many examples, but no fewer than 10 of a class."""
    if len(y) <= MOST_EXAMPLES:
        return nodes, y
    kept = ranks(spaces, nodes, y) < np.maximum(np.bincount(y) * MOST_EXAMPLES / len(y), 10)[y]
    return nodes[kept], y[kept]


def _one_hot(spaces: Spaces, nodes: np.ndarray, y: np.ndarray) -> sp.csr_array:
    cells = nodes.astype(np.int32), y.astype(np.int32)
    return sp.csr_array((np.ones(len(y), np.float32), cells), shape=(len(spaces), y.max() + 1))


def _levelled(spaces: Spaces, scores: Scores) -> Scores:
    """Scale scores to a spread of 1 between classes, so that a fold's are like the whole's."""
    spread = scores(spaces.references).var(1, correction=0).mean().sqrt() + 1e-4
    return lambda queries: scores(queries) / spread


def _silent(ways: int) -> Scores:
    return lambda queries: torch.zeros(len(queries), ways)
