"""Time and peak memory of `robustopt refine`, each run a fresh process from start to exit."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import robustopt_tail as tail
from robustopt_graph import Vectors
from timing import table

NODES, EDGES, HUB, WIDTH = 80_000, 5_900_000, 50_000, 128


def wiki(folder):
    graph = tail.load_benchmark("wiki").graph
    tail.write_embeddings(Vectors(graph.ids, tail.DeepWalk()(graph)), folder / "wiki.txt")
    return Path(os.environ["ROBUSTOPT_DATA"], "wiki/graph.adjlist"), folder / "wiki.txt"


def flickr_sized(folder):
    """Write a graph with log-normal degrees, of which about a tenth are tails, and one hub."""
    rng = np.random.default_rng(0)
    weights = rng.lognormal(sigma=1.6, size=NODES)
    ends = rng.choice(np.arange(1, NODES + 1), (2 * EDGES, 2), p=weights / weights.sum())
    hub = np.stack([np.zeros(HUB, int), 1 + rng.choice(NODES, HUB, replace=False)], axis=1)
    pairs = pd.DataFrame(np.sort(np.concatenate([hub, ends]))).drop_duplicates()
    pairs[pairs[0] != pairs[1]][:EDGES].to_csv(folder / "big.csv", header=False, index=False)
    vectors = rng.normal(size=(NODES + 1, WIDTH)).astype(np.float32)
    tail.write_embeddings(Vectors(None, vectors), folder / "big.txt")
    return folder / "big.csv", folder / "big.txt"


# A child starts with its parent's peak memory, so a small process stands between the two.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def rows(folder):
    for make in wiki, flickr_sized:
        edges, vectors = make(folder)
        for objective in "classification", "links":
            command = [sys.executable, "-m", "robustopt", "refine", "--objective", objective]
            command += ["--edges", edges, "--embeddings", vectors, "--out", folder / "out.txt"]
            start = time.perf_counter()
            output = subprocess.check_output([sys.executable, "-c", MEASURE, *command], text=True)
            seconds = time.perf_counter() - start
            summary, kibibytes = output.splitlines()
            gigabytes = int(kibibytes) * 1024 / 1e9
            result = summary.rpartition(": ")[2]
            yield make.__name__, objective, result, f"{seconds:.1f}", f"{gigabytes:.2f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        table(["graph", "objective", "result", "seconds", "peak GB"], rows(Path(scratch)))
