"""Node classification by logistic regression on frozen vectors."""

import numpy as np
from sklearn.linear_model import LogisticRegression


def score_classes(
    x: np.ndarray, labels: np.ndarray, train: np.ndarray, test: np.ndarray
) -> dict[str, float]:
    """Fit on some nodes, and return the accuracy and the micro-F1 on others, in percent.

    With one class a node the model is multinomial, and the two figures are equal. With several
    there is a model for each class, a node is given as many classes as it truly has, and its
    accuracy is the Jaccard overlap of the two sets.

    Args:
        x: A vector for each node.
        labels: ``[nodes, classes]``, True where a node is in a class.
        train: The positions of the nodes to fit on. Unlabelled ones are left out.
        test: The positions of the nodes to score. Unlabelled ones are left out.
    """
    right, either, truth = overlaps(x, labels, train, test)
    return {"accuracy": 100 * np.mean(right / either), "micro-F1": 100 * right.sum() / truth.sum()}


def overlaps(
    x: np.ndarray, labels: np.ndarray, train: np.ndarray, test: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count each labelled test node's classes: both given and true, either, and true."""
    if np.intersect1d(train, test).size:
        raise ValueError("A node is among both the training nodes and the test nodes.")
    train, test = (nodes[labels[nodes].any(1)] for nodes in (train, test))
    if not len(train) or not len(test):
        raise ValueError(f"There are {len(train)} labelled nodes to fit and {len(test)} to score.")
    if labels.sum(1).max() == 1:
        chances = _chances(x[train], labels[train].argmax(1), x[test], labels.shape[1])
    else:
        each = [_chances(x[train], y.astype(int), x[test], 2)[:, 1] for y in labels[train].T]
        chances = np.stack(each, axis=1)
    truth = labels[test]
    chosen = (-chances).argsort(1).argsort(1) < truth.sum(1, keepdims=True)
    return (chosen & truth).sum(1), (chosen | truth).sum(1), truth.sum(1)


def _chances(x: np.ndarray, y: np.ndarray, asked: np.ndarray, classes: int) -> np.ndarray:
    chances, seen = np.zeros((len(asked), classes)), np.unique(y)
    if len(seen) == 1:
        chances[:, seen] = 1
    else:
        chances[:, seen] = LogisticRegression(max_iter=1000).fit(x, y).predict_proba(asked)
    return chances
