"""Time fit and predict on generated graphs with 10 directed edges and 128 features a node."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import click
import numpy as np
import pandas as pd
import torch
from torch_geometric.data import Data

from robustopt_graph import fit
from timing import table


def generated(nodes, classes):
    rng, y = np.random.default_rng(0), torch.arange(nodes) % classes
    source = np.arange(nodes).repeat(5)
    target = rng.integers(nodes // classes, size=len(source)) * classes + source % classes
    target = np.where(rng.random(len(source)) < 0.6, target, rng.permutation(target))
    edges = torch.tensor(np.stack([source, target]))
    torch.manual_seed(0)
    x = torch.randn(nodes, 128)
    x.view(-1, classes, 128).add_(0.1 * torch.randn(classes, 128))
    return Data(x=x, edge_index=torch.cat([edges, edges.flip(0)], 1), y=y)


def measure(nodes, classes):
    """Label half the nodes but for two classes. Predict those from one example each, then all.

    Then give half of the nodes a number, and a set of labels, and predict the other half.
    """
    data = generated(nodes, classes)
    data.y[(data.y < 2) | (torch.arange(nodes) >= nodes // 2)] = -1
    times, accuracies = [time.perf_counter()], []
    model = fit(data)
    times.append(time.perf_counter())
    for support in {0: 0, 1: 1}, None:
        found = model.predict(support)
        times.append(time.perf_counter())
        asked = found[(found.node % classes < 2) == bool(support)]
        accuracies.append(100 * (asked.label == asked.node % classes).mean())
    known = np.arange(nodes // 2)
    numbers = pd.Series(known % classes + np.random.default_rng(0).normal(size=len(known)))
    sets = pd.Series([frozenset([c, (c + 1) % classes]) for c in range(classes)])
    for call, given in (model.regress, numbers), (model.predict, sets[known % classes]):
        start = time.perf_counter()
        call(given.set_axis(known), np.arange(nodes // 2, nodes))
        times.append(times[-1] + time.perf_counter() - start)
    return *np.diff(times), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, *accuracies


@click.command(help=__doc__)
@click.option("--nodes", multiple=True, default=[100_000, 1_000_000], show_default=True)
@click.option("--classes", default=10, show_default=True)
def main(nodes, classes):
    titles = ["Nodes", "Classes", "fit, s", "predict new, s", "predict known, s"]
    titles += ["Numbers, s", "Sets, s", "Peak, GB"]
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        found = ((n, pool.submit(measure, n, classes).result()) for n in nodes)
        rows = ([n, classes, *(f"{v:.1f}" for v in values)] for n, values in found)
        table([*titles, "New, %", "Known, %"], rows)


if __name__ == "__main__":
    main()
