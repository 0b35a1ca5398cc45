"""Signs, directions, numbers, sets and wrong labels, beside ridge and trees on plain columns."""

import json
import os
from functools import partial
from pathlib import Path

import click
import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from scipy.io import loadmat
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import RidgeCV
from sklearn.metrics import average_precision_score, r2_score, roc_auc_score
from sklearn.preprocessing import scale

import labelled_graphs
import robustopt_graph as graph
from cells import shown
from timing import table

ROOT = Path(os.environ.get("ROBUSTOPT_DATA", "."))
SPLITS = 3


def baselines(data, examples, targets, tests):
    """Fit ridge and trees to degrees, features, and the neighbours' mean features and targets."""
    known, columns = np.zeros((len(data), targets.shape[1])), []
    known[examples] = targets - targets.mean(0)
    x = np.empty((len(data), 0))
    if data.features is not None:
        x = TruncatedSVD(32, random_state=0).fit_transform(data.features)
    for links in data.relations:
        degree = links.sum(1)[:, None]
        votes = links @ known / (1 + links[:, examples].sum(1)[:, None])
        columns += [np.log1p(degree), links @ x / degree.clip(1), votes]
    x = scale(np.hstack([x, *columns]))
    trees = RandomForestRegressor(100, min_samples_leaf=3, max_features=0.3, random_state=0)
    y = targets.squeeze(1) if targets.shape[1] == 1 else targets
    return [m.fit(x[examples], y).predict(x[tests]) for m in (RidgeCV(np.logspace(-1, 4)), trees)]


def divided(nodes, count, seed):
    examples, tests = np.split(np.random.default_rng(seed).permutation(nodes), [count])
    return examples, tests[:2000]


def signs(count, as_number, seed):
    """Call a trader bad if a rating in a held-out half of the edges is negative."""
    edges = pd.read_csv(ROOT / "bitcoin-alpha/bitcoin_alpha.csv").dropna().to_numpy(int)
    seen, held = np.array_split(np.random.default_rng(seed).permutation(edges), 2)
    ids = pd.RangeIndex(edges.max() + 1)
    data = graph.Graph.of(seen[:, :2].T, ids, weights=seen[:, 2], directed=True)
    y = np.isin(ids, held[held[:, 2] < 0, 1])
    examples, tests = divided(np.intersect1d(held[:, 1], seen[:, :2]), count, seed)
    model, support = graph.fit(data), dict(zip(examples, y[examples] * 1, strict=True))
    found = (
        model.regress(support, tests).value if as_number else model.predict_proba(support, tests)[1]
    )
    others = baselines(data, examples, y[examples, None] * 1.0, tests)
    return [100 * roc_auc_score(y[tests], each) for each in (found, *others)]


def traffic():
    folder = ROOT / "chameleon-traffic"
    words = json.loads((folder / "features.json").read_text())
    cells = np.array([(int(node), word) for node, row in words.items() for word in set(row)])
    x, y = sp.csr_array((np.ones(len(cells)), cells.T)), pd.read_csv(folder / "target.csv").target
    edges = pd.read_csv(folder / "edges.csv").to_numpy().T
    return graph.fit(graph.Graph.of(edges, y.index, x, directed=True)), np.log(y.to_numpy())


def numbers(model, y, count, seed):
    examples, tests = divided(len(y), count, seed)
    found = model.regress(dict(zip(examples, y[examples], strict=True)), tests)
    others = baselines(model.graph, examples, y[examples, None], tests)
    covered = 100 * ((found.low <= y[tests]) & (y[tests] <= found.high)).mean()
    return [*(100 * r2_score(y[tests], each) for each in (found.value, *others)), covered]


def several(name):
    if name == "ppi":
        edges = np.loadtxt(ROOT / "ppi/PPI.ungraph", int).T
        classes = [line.split() for line in (ROOT / "ppi/PPI.cmty").read_text().splitlines()]
        y = np.stack([np.isin(range(edges.max() + 1), np.array(c, int)) for c in classes], 1)
        return graph.fit(edges), y
    arrays = loadmat(ROOT / "blogcatalog-multilabel/blogcatalog.mat")
    return graph.fit(arrays["network"]), arrays["group"].toarray() > 0


def sets(model, y, count, seed):
    examples, tests = divided(len(y), count, seed)
    found = model.predict_proba({n: set(np.flatnonzero(y[n])) for n in examples}, tests)
    others = baselines(model.graph, examples, y[examples] * 1.0, tests)
    both = [label for label in found.columns if y[tests, label].any()]
    scores = found[both].to_numpy(), *(each[:, both] for each in others)
    return [100 * average_precision_score(y[tests][:, both], each) for each in scores]


def errors(name, seed):
    """Change a tenth of the labels. Return the share of errors among as many first suspects."""
    data, rng = labelled_graphs.load(name), np.random.default_rng(seed)
    y = pd.Series(data.y)[data.y >= 0]
    wrong = y.sample(frac=0.1, random_state=seed).index
    y[wrong] = (y[wrong] + rng.integers(1, y.max() + 1, len(wrong))) % (y.max() + 1)
    found = graph.fit(data, y).suspects().node.isin(wrong)
    return [
        100 * found[: len(wrong)].mean(),
        100 * found[: found.cumsum().searchsorted(len(wrong) / 10) + 1].mean(),
    ]


def compared(name, measure):
    scores = np.array([measure(seed) for seed in range(SPLITS)])
    best = scores[:, 1 + scores[:, 1:3].mean(0).argmax()]
    cells = [f"{mean:.1f}" for mean in scores.mean(0)]
    return name, *cells[:3], shown((scores[:, 0] - best)[:, None], "+.1f"), "".join(cells[3:])


def rows():
    for count in 200, 700:
        yield compared(f"Bitcoin Alpha, AUC, {count} labels", partial(signs, count, False))
        yield compared("The same, by regress on 0 and 1", partial(signs, count, True))
    model, y = traffic()
    for count in 30, 200, 1000:
        yield compared(f"Page traffic, R², {count} values", partial(numbers, model, y, count))
    for name in "ppi", "blogcatalog":
        model, y = several(name)
        for count in len(y) // 10, len(y) // 2:
            yield compared(f"{name}, mean AP, {count} sets", partial(sets, model, y, count))


@click.command(help=__doc__)
def main():
    torch.set_num_threads(1)
    table(["Task", "Ours", "Ridge", "Trees", "Lead", "Coverage"], rows())
    found = (
        (n, np.mean([errors(n, s) for s in range(SPLITS)], 0))
        for n in ("reed-year", "hopkins-year", "cora")
    )
    titles = ["Graph", "Precision of as many suspects as errors", "Until a tenth are found"]
    table(titles, ((name, *(f"{v:.0f}" for v in scores)) for name, scores in found))


if __name__ == "__main__":
    main()
