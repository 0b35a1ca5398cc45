"""Random labelled graphs of many kinds, for the pool's prior to learn from."""

import numpy as np
import pandas as pd
import scipy.sparse as sp

import robustopt_graph as graph


def generated(rng):
    """Return a block model whose classes have subgroups, with words, columns or no features.

    Links stay within classes, cross them, are random, or follow something else that the features
    also show. Some classes show in a node's neighbours more than in the node.
    """
    nodes, ways = int(rng.integers(800, 2500)), int(rng.choice([2, 2, 3, 4, 6, 8]))
    y = rng.choice(ways, nodes, p=_shares(0.03 + rng.dirichlet(np.full(ways, rng.choice([2, 8])))))
    subgroups = rng.choice([1, 2, 4])
    group = y * subgroups + rng.integers(subgroups, size=nodes)
    activity = rng.lognormal(0, rng.uniform(0.2, 1), nodes)
    activity *= rng.lognormal(0, rng.choice([0.05, 0.3, 0.8]), ways)[y]
    kind = rng.choice(["words", "columns", "none"], p=[0.3, 0.6, 0.1])
    links = rng.choice(["within", "across", "random", "other"], p=[0.35, 0.15, 0.15, 0.35])
    links = "within" if kind == "none" else links

    source = rng.choice(nodes, int(nodes * np.exp(rng.uniform(0.4, 2.8))), p=_shares(activity))
    target = rng.choice(nodes, len(source), p=_shares(activity))
    groups = np.arange(ways * subgroups)
    partner = (groups + subgroups) % len(groups) if links == "across" else groups
    ordered = rng.random(len(source)) < (0 if links == "random" else rng.uniform(0.3, 0.9))
    block = rng.permutation(group) if links == "other" else group
    for each in np.unique(block):
        members, chosen = np.flatnonzero(block == each), ordered & (partner[block[source]] == each)
        target[chosen] = rng.choice(members, chosen.sum(), p=_shares(activity[members]))

    x, signal = None, np.exp(rng.uniform(-1.2, 0.6))
    if kind != "none":
        width = int(rng.integers(200, 600) if kind == "words" else np.exp(rng.uniform(0.8, 4.6)))
        centres = rng.normal(size=(ways, width))[y]
        if links != "within" and rng.random() < 0.25:
            ends = (np.r_[source, target], np.r_[target, source])
            around = sp.csr_array((np.ones(len(ends[0])), ends), (nodes, nodes))
            centres = around @ centres / np.sqrt(around.sum(1).clip(1))[:, None]
        centres += rng.normal(size=(len(groups), width))[block] * rng.uniform(0.2, 0.8)
        topics = rng.normal(size=(nodes, 6)) @ rng.normal(size=(6, width)) * rng.uniform(0, 0.4)
        if kind == "words":
            rates = np.exp(0.6 * signal * centres + topics + rng.normal(size=width))
            x = rng.random(rates.shape) < rng.uniform(10, 40) * rates / rates.sum(1, keepdims=True)
        else:
            useful = np.arange(width) < rng.integers(1, width + 1)
            x = 2 * signal * centres * useful / useful.sum() ** 0.5 + topics
            x += rng.normal(size=x.shape)
    return graph.Graph.of(np.stack([source, target]), pd.RangeIndex(nodes), x).labelled(y)


def _shares(weights):
    return weights / weights.sum()
