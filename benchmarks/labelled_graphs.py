"""Every public graph in the data folder whose nodes have one label each."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import loadmat
from sklearn.feature_extraction.text import CountVectorizer
from torch_geometric.io import read_npz

import robustopt_graph as graph
from robustopt_graph.datasets import NAMED
from robustopt_graph.reduction import features_of

NAMES = [*NAMED, "digits", "chameleon", "minesweeper", "twitch", "cora-text"]
NAMES += ["facebook-links", "wiki", "email", "dblp"]
NEW = ["texas", "brazil-airports", "reed-year", "reed-dorm"]
"""No prior was trained on these."""
NAMES += NEW
SET_ASIDE = ["acm", "europe-airports", "hopkins-year"]
"""No choice of design or of prior has seen these."""
_COLLEGE = "status", "gender", "major", "minor", "dorm", "year", "school"


def load(name):
    data = _read(name, Path(os.environ["ROBUSTOPT_DATA"]))
    return data if data.features is None else replace(data, features=features_of(data))


def _read(name, root):
    if name == "facebook-links":
        return replace(load("facebook"), features=None)
    if name == "acm":
        return graph.as_graph(read_npz(str(root / "acm/acm.npz")))
    if name.endswith("airports"):
        labels = pd.read_csv(root / f"airports/labels-{name}.txt", sep=" ").sort_values("node")
        return _graph(np.loadtxt(root / f"airports/{name}.edgelist", int), labels.label)
    if name.startswith(("reed", "hopkins")):
        file = "Reed98.mat" if name.startswith("reed") else "JohnsHopkins55.mat"
        return _college(loadmat(root / "colleges" / file), name.split("-")[1])
    if name in ("chameleon", "minesweeper", "texas"):
        arrays = np.load(next((root / name).glob("*.npz")))
        y = arrays["node_labels"]
        y = np.where(np.bincount(y)[y] > 1, y, -1)  # A class of one node cannot be tested.
        return _graph(arrays["edges"], y, arrays["node_features"])
    if name == "twitch":
        table = pd.read_csv(root / "twitch-ptbr/PTBR_target.csv").sort_values("new_id")
        x = np.column_stack([table.days, table.mature, np.log1p(table.views)])
        return _graph(
            pd.read_csv(root / "twitch-ptbr/PTBR_edges.csv"), table.partner.astype(int), x
        )
    if name == "cora-text":
        texts, groups = (_lines(root / name / file) for file in ("data.txt", "group.txt"))
        x = CountVectorizer(min_df=2, binary=True).fit_transform(texts)
        y = [int(group.strip() or -1) for group in groups]
        return _graph(np.loadtxt(root / name / "graph.txt", int), y, x)
    if name in ("wiki", "email"):
        rows = [list(map(int, line.split())) for line in _lines(root / name / "graph.adjlist")]
        edges = np.array([(row[0], other) for row in rows for other in row[1:]]) - 1
        nodes, labels = np.loadtxt(root / name / "node_class.txt", int).T
        y = np.full(max(edges.max() + 1, nodes.max()), -1)
        y[nodes - 1] = labels
        return _graph(edges, y)
    if name == "dblp":
        edges = np.loadtxt(root / "dblp/dblp.ungraph", int)
        classes = [np.array(line.split(), int) for line in _lines(root / "dblp/dblp.cmty")]
        y = np.full(edges.max() + 1, -1)
        for label, members in enumerate(classes):
            y[members] = label
        y[np.bincount(np.concatenate(classes), minlength=len(y)) > 1] = -1
        return _graph(edges, y)
    return graph.as_graph(graph.load_dataset(name))


def _college(arrays, target):
    """Predict one column from the others. A class needs 20 students, and 0 means unknown."""
    table = pd.DataFrame(arrays["local_info"], columns=_COLLEGE).replace(0, None)
    y = table.pop(target)
    y = pd.factorize(y.where(y.map(y.value_counts()) >= 20), sort=True)[0]
    x = pd.get_dummies(table.drop(columns="school"), columns=table.columns[:-1])
    return _graph(np.transpose(arrays["A"].nonzero()), y, x.to_numpy(np.float32))


def _graph(edges, y, x=None):
    return graph.Graph.of(np.asarray(edges).T, pd.RangeIndex(len(y)), x).labelled(np.asarray(y))


def _lines(path):
    return path.read_text().splitlines()


def split(y, labels, rng, tests=2000):
    """Return the examples and the test nodes. ``labels`` is a count for each class, or a share.

    No class gives more than half of its nodes.
    """
    members = [rng.permutation(np.flatnonzero(y == each)) for each in range(y.max() + 1)]
    wanted = [labels if labels >= 1 else int(labels * len(each)) for each in members]
    taken = [m[: max(1, min(n, len(m) // 2))] for m, n in zip(members, wanted, strict=True)]
    examples = np.sort(np.concatenate(taken))
    return examples, rng.permutation(np.setdiff1d(np.flatnonzero(y >= 0), examples))[:tests]
