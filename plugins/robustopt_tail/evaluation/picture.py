"""The slides' picture of embeddings before and after refinement."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

import robustopt as ro
from robustopt_io import Graph
from robustopt_tail.problem import MAX_DEGREE

_CLASSES, _MOST_NODES = 10, 3000


def plot_refinement(
    graph: Graph,
    before: np.ndarray,
    after: np.ndarray,
    path: Path | str,
    *,
    max_degree: int = MAX_DEGREE,
    seed: int = 0,
) -> Figure:
    """Save two panels with solid tails, hollow heads and a colour for each class.

    One t-SNE lays out the heads with both versions of the tails, so only tails move between the
    panels. It shows the ten largest classes, and at most 3,000 of their linked nodes.
    """
    rng, shown = np.random.default_rng(seed), (graph.y >= 0) & (graph.degree > 0)
    largest = np.argsort(-np.bincount(graph.y[shown]), kind="stable")[:_CLASSES]
    nodes = rng.permutation(np.flatnonzero(shown & np.isin(graph.y, largest)))[:_MOST_NODES]
    if len(nodes) < 3:
        raise ValueError("The picture needs at least three nodes with a label and a link.")
    tail = graph.degree[nodes] <= max_degree
    points = np.concatenate([np.asarray(before)[nodes], np.asarray(after)[nodes[tail]]])
    layout = TSNE(perplexity=min(30, len(points) / 3), metric="cosine", random_state=seed)
    first, new = np.split(layout.fit_transform(points), [len(nodes)])
    heads, old = first[~tail], first[tail]
    colours = colormaps["tab10"]((graph.y[nodes, None] == largest).argmax(1))

    figure = Figure((10, 5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, tails, title in zip(panels, (old, new), ("Base", "Refined"), strict=True):
        panel.scatter(*heads.T, s=22, facecolors="none", edgecolors=colours[~tail], linewidths=0.7)
        panel.scatter(*tails.T, s=26, color=colours[tail], edgecolors="black", linewidths=0.3)
        panel.set(title=f"{title}: solid tails, hollow heads", xticks=[], yticks=[])
    with ro.atomic_write(path) as draft:
        figure.savefig(draft, dpi=100)
    return figure
