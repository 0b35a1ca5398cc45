"""The labelled graphs of the benchmarks, from the folder that ``ROBUSTOPT_DATA`` names."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.io import loadmat

import robustopt as ro
import robustopt_io
from robustopt_graph import load_dataset
from robustopt_io import Graph, as_graph, read_graph


@dataclass(frozen=True, eq=False)
class Benchmark:
    """A graph with labels.

    Attributes:
        graph: The graph.
        labels: ``[nodes, classes]``, True where a node is in a class. A node may be in several.
        test: The positions of a fixed set of test nodes, if the graph comes with one.
    """

    graph: Graph
    labels: np.ndarray
    test: np.ndarray | None = None

    @classmethod
    def of(cls, graph: Graph, test: np.ndarray | None = None) -> "Benchmark":
        """Take the labels from the graph."""
        return cls(graph, graph.y[:, None] == np.arange(len(graph.classes)), test)


def _authors(folder: Path) -> Benchmark:
    graph = read_graph(folder / "graph.adjlist", labels=folder / "node_class.txt")
    return Benchmark.of(graph, graph.locate(robustopt_io.read_text(folder / "test.csv").split()))


def _dblp(folder: Path) -> Benchmark:
    graph, classes = (
        read_graph(folder / "dblp.ungraph"),
        robustopt_io.read_text(folder / "dblp.cmty"),
    )
    members = [graph.ids.isin(line.split()) for line in classes.splitlines()]
    return Benchmark(graph, np.stack(members, axis=1))


def _blogcatalog(folder: Path) -> Benchmark:
    path = folder / "blogcatalog.mat"
    return Benchmark(read_graph(path), loadmat(path)["group"].toarray() > 0)


def _arrays(folder: Path) -> Benchmark:
    with np.load(next(folder.glob("*.npz"))) as file:
        graph = as_graph(file["edges"].T, len(file["node_labels"]), features=file["node_features"])
        return Benchmark.of(graph.labelled(file["node_labels"]))


NAMED: dict[str, Callable[[Path], Benchmark]] = {
    "wiki": _authors,
    "email": _authors,
    "dblp": _dblp,
    "blogcatalog-multilabel": _blogcatalog,
    "actor": _arrays,
    "chameleon": _arrays,
    "texas": _arrays,
}
_PLANETOID = "cora", "citeseer"


def load_benchmark(name: str) -> Benchmark:
    """Read ``cora``, ``citeseer``, or one of the graphs in `NAMED`."""
    if name in _PLANETOID:
        return Benchmark.of(as_graph(load_dataset(name)))
    if name not in NAMED:
        raise ValueError(f"No benchmark is named {name!r}. {ro.hint(name, [*NAMED, *_PLANETOID])}")
    return NAMED[name](robustopt_io.data_path(name))
