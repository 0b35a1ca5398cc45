"""Average precision of `search` from three examples, beside personalised PageRank.

Every class with under 5% of a graph's nodes, and at least ten, is searched for in turn. The other
labels stay unread. Run it with ROBUSTOPT_DATA set:

    python benchmarks/search.py [GRAPH ...]
"""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

import robustopt_graph as rg
from robustopt_graph.fewshot.search import pagerank
from robustopt_tail.evaluation import datasets as tail_datasets

FEATURED = ["cora", "citeseer", "coauthor-cs", "computers", "blogcatalog", "actor", "facebook"]
ARRAYS = ["minesweeper", "chameleon"]
GRAPHS = [*FEATURED, *ARRAYS, "cora-text", *tail_datasets.NAMED]


def load(name: str) -> tuple[rg.Graph, np.ndarray]:
    """Return a graph and which classes each node is in."""
    folder = Path(os.environ["ROBUSTOPT_DATA"], name)
    if name in tail_datasets.NAMED:
        found = tail_datasets.load_benchmark(name)
        return found.graph, found.labels
    if name in FEATURED:
        graph = rg.as_graph(rg.load_dataset(name))
    elif name in ARRAYS:
        graph = rg.read_graph(*[next(folder.glob("*.npz"))] * 3)
    else:
        texts, groups = (
            rg.files.read_text(folder / f).splitlines() for f in ("data.txt", "group.txt")
        )
        graph = rg.read_graph(folder / "graph.txt", pd.DataFrame({"text": texts}))
        graph = graph.labelled(groups[int(node)].strip() or None for node in graph.ids)
    return graph, graph.y[:, None] == np.arange(len(graph.classes))


def trials(graph: rg.Graph, classes: np.ndarray, draws: int) -> Iterator[dict[str, float]]:
    """Yield each method's average precision, in percent, for each draw of examples."""
    model, rng = rg.fit(graph.labelled([None] * len(graph))), np.random.default_rng(0)
    for members in np.repeat(classes.T, draws, axis=0):
        examples = rng.choice(np.flatnonzero(members), 3, replace=False)
        found, rank = model.search(graph.ids[examples]), pagerank(graph, examples)
        nodes = graph.locate(found.node)
        scores = {
            "search": found.score,
            "PageRank": rank[nodes],
            "PageRank / degree": (rank / graph.degree.clip(1))[nodes],
        }
        yield {name: 100 * average_precision_score(members[nodes], s) for name, s in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=GRAPHS)
    parser.add_argument("--searches", type=int, default=120, help="At least this many a graph.")
    options = parser.parse_args()
    print("| Graph | Classes | `search` | PageRank | PageRank / degree | Lead over PageRank |")
    print("|---|---|---|---|---|---|")
    for name in options.graphs:
        graph, labels = load(name)
        sizes = labels.sum(0)
        classes = labels[:, (sizes >= 10) & (sizes < 0.05 * len(graph))]
        if not classes.size:
            continue
        versions = {name: graph}
        if graph.features is not None:
            versions[f"{name}, features withheld"] = replace(graph, features=None)
        for title, version in versions.items():
            table = pd.DataFrame(trials(version, classes, -(-options.searches // classes.shape[1])))
            lead = table["search"] - table["PageRank"]
            means = " | ".join(f"{mean:.1f}" for mean in table.mean())
            row = f"{title} | {classes.shape[1]} | {means} | {lead.mean():+.1f} ± {lead.sem():.1f}"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
