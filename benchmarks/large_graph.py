"""Time fit and predict on generated graphs with 10 directed edges and 128 features a node."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import click
import numpy as np
import torch
from torch_geometric.data import Data

from robustopt_graph import fit
from timing import table

CLASSES = 10


def generated(nodes):
    rng, y = np.random.default_rng(0), torch.arange(nodes) % CLASSES
    source = np.arange(nodes).repeat(5)
    target = rng.integers(nodes // CLASSES, size=len(source)) * CLASSES + source % CLASSES
    target = np.where(rng.random(len(source)) < 0.6, target, rng.permutation(target))
    edges = torch.tensor(np.stack([source, target]))
    x = torch.randn(nodes, 128)
    x.view(-1, CLASSES, 128).add_(0.1 * torch.randn(CLASSES, 128))
    return Data(x=x, edge_index=torch.cat([edges, edges.flip(0)], 1), y=y.where(y < 8, -1))


def measure(nodes):
    data, start = generated(nodes), time.perf_counter()
    model = fit(data)
    fitted = time.perf_counter()
    found = model.predict({8: 8, 9: 9}, np.arange(nodes))
    done, new = time.perf_counter(), found[found.node % CLASSES >= 8]
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return fitted - start, done - fitted, gigabytes, 100 * (new.label == new.node % CLASSES).mean()


@click.command(help=__doc__)
@click.option("--nodes", multiple=True, default=[100_000, 1_000_000], show_default=True)
def main(nodes):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        rows = ([n, *(f"{v:.1f}" for v in pool.submit(measure, n).result())] for n in nodes)
        table(["Nodes", "fit, s", "predict, s", "Peak memory, GB", "Accuracy, %"], rows)


if __name__ == "__main__":
    main()
