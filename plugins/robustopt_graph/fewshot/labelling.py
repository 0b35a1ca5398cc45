"""What ``robustopt classify`` and ``robustopt search`` do."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

import robustopt as ro
from robustopt_graph.fewshot.estimate import Estimate
from robustopt_graph.fewshot.model import fit
from robustopt_graph.files.content import File
from robustopt_graph.files.examples import read_examples
from robustopt_graph.files.labels import read_labels
from robustopt_graph.files.reading import read_graph
from robustopt_graph.files.spelling import spelled
from robustopt_graph.graph import Graph

log = logging.getLogger(__name__)

_OPERATIONS_A_NODE = 10**4


def classify(
    support: File | None,
    support_columns: list[str] | None,
    multi_label: str | None,
    unlabelled: str | None,
    transductive: bool,
    with_known: bool,
    probabilities: bool,
    no_estimate: bool,
    seed: int,
    device: str,
    **files: Any,
) -> tuple[pd.DataFrame, Estimate | None]:
    """Return the predictions for the files of `read_graph`, and their estimated accuracy."""
    cells: dict[str, Any] = {"multi_label": multi_label, "unlabelled": unlabelled}
    graph = read_graph(**files, **cells, support=support, support_columns=support_columns)
    examples, asked = None, graph.y < 0
    if support is not None:
        examples = read_labels(support, columns=support_columns, known=graph.ids, **cells).dropna()
        examples.index = examples.index.astype(str)
        given = _located(graph, examples.index, support)
        asked[given] = False
        if not asked.any():
            log.warning("Every node has a label, so all but the examples are labelled afresh.")
            asked[:], asked[given] = True, False
        if examples.nunique() > 1 and not with_known:
            # The support's classes count as new, so the prior must not learn from them.
            graph = graph.without(examples)
            if len(graph.classes):
                log.warning(
                    "Every node gets one of the support's classes, and the estimate assumes that "
                    "it belongs to one. With --with-known, the known classes compete too."
                )
    elif not asked.any():
        log.warning("Every node has a label already, so there is none to predict.")
    with ro.threads_for(_OPERATIONS_A_NODE * len(graph)):
        model = fit(graph, seed=seed, device=device)
        choice = {"transductive": transductive, "with_known": with_known}
        table = _table(model.predict_proba(examples, graph.ids[asked], **choice), probabilities)
        return table, None if no_estimate else model.estimate(examples, seed=seed, **choice)


def search(
    example: Sequence[str],
    examples: File | None,
    example_column: str | None,
    top: int | None,
    seed: int,
    device: str,
    **files: Any,
) -> pd.DataFrame:
    """Return the nodes in the files of `read_graph`, ranked by their likeness to the examples."""
    graph = read_graph(**files)
    given = _located(graph, spelled(list(example), graph.ids).tolist(), "--example")
    if examples is not None:
        nodes = read_examples(examples, example_column, graph.ids)
        given = np.append(given, _located(graph, nodes, examples))
    if not len(given):
        raise ValueError(f"{examples} names no node of the graph, such as {graph.ids[0]!r}.")
    with ro.threads_for(_OPERATIONS_A_NODE * len(graph)):
        model = fit(graph, seed=seed, device=device)
        return model.search(graph.ids[given], top).round({"score": 4})


def _located(graph: Graph, nodes: Sequence[str] | pd.Index, source: File) -> np.ndarray:
    try:
        return graph.locate(nodes)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _table(chances: pd.DataFrame, probabilities: bool) -> pd.DataFrame:
    values = chances.to_numpy(float)
    best = chances.columns[values.argmax(1)]
    columns = {"node": chances.index, "label": best, "confidence": values.max(1).round(4)}
    if probabilities:
        # The wrapping keeps a label from being a formula, or the name of another column.
        order = sorted(enumerate(chances.columns), key=lambda pair: str(pair[1]))
        columns |= {f"p({label})": values[:, place].round(6) for place, label in order}
    return pd.DataFrame(columns)
