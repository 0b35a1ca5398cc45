"""What ``robustopt classify`` does."""

import logging
from typing import Any

import pandas as pd

from robustopt_graph.fewshot.estimate import Estimate, estimate
from robustopt_graph.fewshot.model import fit
from robustopt_graph.files.labels import read_labels
from robustopt_graph.files.reading import read_graph
from robustopt_graph.files.tables import File

log = logging.getLogger(__name__)


def classify(
    support: File | None,
    support_columns: list[str] | None,
    transductive: bool,
    seed: int,
    device: str,
    **files: Any,
) -> tuple[pd.DataFrame, Estimate | None]:
    """Return the predictions for the files of `read_graph`, and their estimated accuracy."""
    graph = read_graph(**files)
    examples, asked = None, graph.y < 0
    if support is not None:
        examples = read_labels(support, columns=support_columns, known=graph.ids).dropna()
        examples.index = examples.index.astype(str)
        try:
            given = graph.locate(examples.index)
        except ValueError as error:
            raise ValueError(f"{support}: {error}") from None
        asked[given] = False
        if not asked.any():
            log.warning("Every node has a label, so all but the examples get one of the new ones.")
            asked[:], asked[given] = True, False
        if examples.nunique() > 1:
            # The support's classes count as new, so the prior must not learn from them.
            graph = graph.without(examples)
    elif not asked.any():
        log.warning("Every node has a label already, so there is none to predict.")
    model = fit(graph, seed=seed, device=device)
    table = model.predict(examples, graph.ids[asked], transductive=transductive)
    nodes, y, _ = model.examples(examples)
    return table.round({"confidence": 4}), estimate(model.classifier, nodes, y, transductive, seed)
