"""The data that the regressor and its sampler take in a YAML file."""

from pathlib import Path

import numpy as np

from robustopt_io import Graph, read_graph
from robustopt_tail.alignment import Alignment
from robustopt_tail.bases.walks import DeepWalk
from robustopt_tail.files.embeddings import read_embeddings
from robustopt_tail.problem import MAX_DEGREE


def embedded(edges: Path, embeddings: Path | None = None) -> Graph:
    """Return a graph whose features are embeddings: those of a file, or else DeepWalk's."""
    graph = read_graph(edges)
    given = read_embeddings(embeddings, known=graph.ids) if embeddings else DeepWalk()(graph)
    aligned = Alignment.of(graph, given, MAX_DEGREE)
    return Graph.of(np.stack(aligned.problem.links.nonzero()), aligned.nodes, aligned.problem.x)
