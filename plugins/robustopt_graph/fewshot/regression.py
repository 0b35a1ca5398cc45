"""Predicts real targets: a number for each node, or a column of 0 and 1 for each label of a set.

The experts are those of classes, fitted to the matrix of targets. Each also predicts examples that
it did not see, and from those come the experts' weights, the intervals and the probabilities.
"""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp
import torch
from scipy.optimize import nnls
from scipy.special import expit, logit, stdtrit
from torch import Tensor

from robustopt_graph.fewshot import experts
from robustopt_graph.fewshot.spaces import Spaces

Predict = Callable[[np.ndarray], np.ndarray]

_FOLDS, _ENOUGH, _CELLS = 5, 2000, 10**6
_PENALTIES = 10.0 ** np.arange(-1.5, 2.6, 0.5)
_COVERAGE = 0.9


class Regression:
    """A weighted sum of experts, with weights that are not negative.

    Args:
        spaces: The graph.
        z: Its nodes' embeddings.
        nodes: The examples.
        targets: ``[examples, columns]``.
    """

    def __init__(self, spaces: Spaces, z: Tensor, nodes: np.ndarray, targets: np.ndarray) -> None:
        shuffled = spaces.order[nodes].argsort()
        nodes, self._targets = nodes[shuffled], targets[shuffled]
        self._mean, self._unit = targets.mean(0), targets.std(0).mean() or 1.0
        y = ((self._targets - self._mean) / self._unit).astype(np.float32)
        few, tested = slice(experts.MOST_EXAMPLES), slice(_ENOUGH)
        around = _neighbours(spaces, nodes, y)
        fitted = [
            *(_ridge(parts, nodes[few], y[few]) for parts in spaces.ridge_inputs(z)),
            *((each, each(nodes[tested])) for each in around),
            *_spreading(spaces, nodes, y),
            *_trees(spaces, around, nodes[few], y[few]),
        ]
        self._experts = [expert for expert, _ in fitted]
        held = np.stack([found[tested] for _, found in fitted], -1).reshape(-1, len(fitted))
        # One more example for each expert says that all weigh alike, which steadies a small set.
        prior = np.eye(len(fitted)), np.full(len(fitted), 1 / len(fitted))
        self._weights = nnls(np.vstack([held, prior[0]]), np.append(y[tested], prior[1]))[0]
        self._held = self._mean + self._unit * (held @ self._weights).reshape(-1, y.shape[1])

    def values(self, queries: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the queries' predicted targets, chunk by chunk."""
        used = [pair for pair in zip(self._weights, self._experts, strict=True) if pair[0]]
        size = max(min(20_000, _CELLS // len(self._mean)), 1)
        for start in range(0, len(queries), size):
            chunk = queries[start : start + size]
            total = sum((w * expert(chunk) for w, expert in used), np.zeros((len(chunk), 1)))
            yield self._mean + self._unit * total

    def half_width(self) -> float:
        """Return half of a 90% interval: a conformal quantile of the held-out errors."""
        errors = np.sort(np.abs(self._targets[:_ENOUGH] - self._held).ravel())
        count = len(errors)
        # The weights and the mean were fitted to these same errors.
        widening = 1 + (1 + np.count_nonzero(self._weights) / 2) / count
        if (rank := int(np.ceil((count + 1) * _COVERAGE))) <= count:
            return float(widening * errors[rank - 1])
        return float(widening * stdtrit(count - 1, 0.5 + _COVERAGE / 2) * np.mean(errors**2) ** 0.5)

    def probabilities(self, queries: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the chance of each label, by one logistic curve through the held-out values."""
        from sklearn.linear_model import LogisticRegression

        shares = (self._targets.sum(0) + 0.5) / (len(self._targets) + 1)

        def columns(values: np.ndarray) -> np.ndarray:
            spread = np.sqrt(shares * (1 - shares))
            lift = np.arcsinh((values - self._mean) / spread)
            return np.stack([lift, np.broadcast_to(logit(shares), values.shape)], -1)

        rows = slice(max(1, _CELLS // len(shares)))
        # Two made-up cells keep the fit defined where the examples all agree.
        x = np.vstack([columns(self._held[rows]).reshape(-1, 2), [[-1, 0], [1, 0]]])
        curve = LogisticRegression().fit(x, np.append(self._targets[:_ENOUGH][rows], [0, 1]))
        slopes = curve.coef_[0].clip([0.01, -np.inf])
        return (expit(columns(each) @ slopes + curve.intercept_) for each in self.values(queries))


def _ridge(parts: list[Tensor], nodes: np.ndarray, y: np.ndarray) -> tuple[Predict, np.ndarray]:
    """Choose the penalty by leaving each example out, which has a closed form."""
    x = experts.rows(parts, nodes).double()
    centre, targets = x.mean(0), torch.from_numpy(y).double()
    squares, basis = torch.linalg.eigh((x - centre).T @ (x - centre))
    x, offset = (x - centre) @ basis, targets.mean(0)
    fits, reach = [], x.T @ (targets - offset)
    for penalty in _PENALTIES:
        weights = reach / (squares[:, None] + penalty)
        leverage = x[:_ENOUGH].square() @ (1 / (squares + penalty)) + 1 / len(x)
        errors = (targets[:_ENOUGH] - offset - x[:_ENOUGH] @ weights) / (1 - leverage[:, None])
        fits.append((float(errors.square().sum()), basis @ weights, targets[:_ENOUGH] - errors))
    _, weights, held = min(fits, key=lambda fit: fit[0])
    weights, offset = weights.float(), (offset - centre @ weights).float()
    return lambda queries: (experts.rows(parts, queries) @ weights + offset).numpy(), held.numpy()


def _neighbours(spaces: Spaces, nodes: np.ndarray, y: np.ndarray) -> list[Predict]:
    """The mean target of a node's neighbours of each kind. No node is its own neighbour."""

    def mean(links: sp.csr_array) -> Predict:
        return lambda queries: (to := links[queries]) @ y / (to.sum(1)[:, None] + 1)

    return [mean(sp.csr_array(links[:, nodes])) for links in spaces.relations]


def _spreading(
    spaces: Spaces, nodes: np.ndarray, y: np.ndarray
) -> list[tuple[Predict, np.ndarray]]:
    """The targets' mean, weighted by how much of each example spreads to a node."""
    if len(spaces) * y.shape[1] > experts.MOST_CELLS:
        return []

    def spread(kept: np.ndarray) -> Predict:
        seeds = torch.zeros(len(spaces), y.shape[1] + 1, dtype=torch.float32)
        seeds[nodes[kept]] = torch.from_numpy(np.pad(y[kept], ((0, 0), (0, 1)), constant_values=1))
        heat = experts.diffused(spaces, seeds, 0.8, 10).numpy()
        return lambda queries: heat[queries, :-1] / (heat[queries, -1:] + 1e-3 * heat[:, -1].mean())

    held = np.zeros_like(y[:_ENOUGH])
    folds = np.arange(len(y)) // -(-len(y) // _FOLDS)
    for fold in np.unique(folds[:_ENOUGH]):
        tested = np.flatnonzero(folds[:_ENOUGH] == fold)
        held[tested] = spread(folds != fold)(nodes[tested])
    return [(spread(folds >= 0), held)]


def _trees(
    spaces: Spaces, around: list[Predict], nodes: np.ndarray, y: np.ndarray
) -> list[tuple[Predict, np.ndarray]]:
    """Extremely randomised trees, which see the neighbours' mean of a single target as well."""
    from sklearn.ensemble import ExtraTreesRegressor

    if len(y) < 20 or y.shape[1] > experts.TREE_CLASSES:
        return []

    def rows(nodes: np.ndarray) -> np.ndarray:
        means = [each(nodes) for each in around if y.shape[1] == 1]
        return np.hstack([experts.tree_columns(spaces, nodes), *means])

    count, leaf = 100 if len(y) < 5000 else 40, 2 + len(y) // 1000
    forest = ExtraTreesRegressor(
        count,
        min_samples_leaf=leaf,
        max_features=0.5,
        bootstrap=True,
        oob_score=True,
        random_state=0,
    ).fit(rows(nodes), y.squeeze(1) if y.shape[1] == 1 else y)
    held = forest.oob_prediction_.reshape(y.shape)
    return [(lambda queries: forest.predict(rows(queries)).reshape(len(queries), -1), held)]
