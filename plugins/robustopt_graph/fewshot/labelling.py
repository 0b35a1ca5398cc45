"""What ``robustopt classify`` and ``robustopt search`` do."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

import robustopt as ro
from robustopt_graph.fewshot.estimate import Estimate
from robustopt_graph.fewshot.model import FewShotModel, fit, load
from robustopt_graph.fewshot.targets import are_sets, as_numbers, refuse_measurements
from robustopt_io import File, Graph, read_examples, read_graph, read_labels, spelled

log = logging.getLogger(__name__)

_OPERATIONS_A_NODE = 10**4
_READING = inspect.signature(read_graph).parameters


@dataclass
class Question:
    """What a command asks about a graph.

    Attributes:
        graph: The graph.
        support: Labelled examples by node, if any were given apart from the graph's labels.
        asked: The ids of the nodes to answer for; None leaves that to the model.
    """

    graph: Graph
    support: pd.Series | None = None
    asked: pd.Index | None = None

    @classmethod
    def read(cls, options: dict[str, Any], graph: Graph | None = None) -> "Question":
        """Read the files that the options name. A given graph takes the place of theirs."""
        question = cls(graph := _read(options) if graph is None else graph)
        if (file := options.get("support")) is not None:
            cells = {key: options.get(key) for key in ("multi_label", "unlabelled")}
            found = read_labels(file, columns=options["support_columns"], known=graph.ids, **cells)
            question.support = found.dropna().set_axis(
                graph.ids[_located(graph, found.dropna().index, file)]
            )
        if (file := options.get("nodes")) is not None:
            listed = read_examples(file, options["node_column"], graph.ids)
            question.asked = graph.ids[pd.unique(_located(graph, listed, file))]
        elif (
            question.support is not None
            and (graph.y[~graph.ids.isin(question.support.index)] >= 0).all()
        ):
            log.warning("Every node has a label, so all but the examples are labelled afresh.")
            others = graph.alike(graph.locate(question.support.index))
            question.asked = graph.ids[others].difference(question.support.index, sort=False)
        elif "support" in options and (graph.y >= 0).all():
            log.warning("Every node has a label already, so there is none to predict.")
        return question

    @contextmanager
    def fitted(self, options: dict[str, Any]) -> Iterator[FewShotModel]:
        with ro.threads_for(_OPERATIONS_A_NODE * len(self.graph)):
            yield fit(self.graph, seed=options["seed"], device=options["device"])

    def check_classes(self) -> None:
        """Refuse labels whose text spells measurements."""
        labels = self.graph.labels[self.graph.y >= 0] if self.support is None else self.support
        try:
            numbers = as_numbers(labels)
        except ValueError:
            return
        refuse_measurements(numbers, "Run `robustopt regress`, or give --as-classes.")


def classify(options: dict[str, Any]) -> tuple[pd.DataFrame, Estimate | None]:
    """Return the predictions, and their estimated accuracy."""
    question = Question.read(options)
    if not options["as_classes"]:
        question.check_classes()
    graph, support = question.graph, question.support
    if support is not None and support.nunique() > 1 and not options["with_known"]:
        if question.asked is None:
            given = graph.locate(support.index)
            free = np.flatnonzero((graph.y < 0) & graph.alike(given))
            question.asked = graph.ids[np.setdiff1d(free, given)]
        # The support's classes count as new, so nothing may be learned from them beforehand.
        question.graph = graph.without(support)
        if len(question.graph.classes):
            log.warning(
                "Every node gets one of the support's classes, and the estimate assumes that "
                "it belongs to one. With --with-known, the known classes compete too."
            )
    with question.fitted(options) as model:
        table = labelled(model, question, options)
        if options["no_estimate"] or options["multi_label"] == "all":
            return table, None
        choice = {key: options[key] for key in ("transductive", "with_known", "seed")}
        return table, model.estimate(support, **choice)


def predict(options: dict[str, Any]) -> pd.DataFrame:
    """Return a stored model's predictions, on its own graph or on the one that the files give."""
    model = load(options["model"], device=options["device"])
    # Files spell every id as text, as a model that was fitted in Python may not.
    model = FewShotModel(replace(model.classifier, graph=_spelled(model.graph)))
    if options["edges"] is not None:
        directed = options["directed"] or model.graph.is_directed
        graph = _read({**options, "directed": directed})
        if (graph.features is None) != (model.graph.features is None):
            how = "with them" if graph.features is None else "without them"
            raise ValueError(f"Give --features as you did to fit, which ran {how}.")
        labelled_anew = options["labels"] or options["support"]
        if 2 * model.graph.ids.isin(graph.ids).sum() < len(model.graph) and not labelled_anew:
            raise ValueError(
                "The files lack most of the model's nodes. Give the whole graph as it is now, "
                "and not only the newcomers."
            )
        model = model.on(graph)
    question = Question.read(options, model.graph)
    with ro.threads_for(_OPERATIONS_A_NODE * len(model.graph)):
        if options["numbers"]:
            return model.regress(question.support, question.asked)
        if not options["as_classes"]:
            question.check_classes()
        return labelled(model, question, options)


def labelled(model: FewShotModel, question: Question, options: dict[str, Any]) -> pd.DataFrame:
    """Return the table of labels, with lists as text."""
    task = question.support, question.asked
    choice = {key: options[key] for key in ("transductive", "with_known")}
    table = model.predict(*task, **choice, explain=options["explain"]).round({"confidence": 4})
    if are_sets(table["label"]):
        table["label"] = ["|".join(sorted(map(str, each))) for each in table["label"]]
    if options["explain"]:
        table["examples"] = ["|".join(map(str, each)) for each in table["examples"]]
    if not options["probabilities"]:
        return table
    chances = model.predict_proba(*task, **choice).astype(float).round(6)
    # The wrapping keeps a label from being a formula, or the name of another column.
    chances = chances.rename(columns=lambda label: f"p({label})")
    return table.join(chances[sorted(chances, key=lambda name: name[:-1])].reset_index(drop=True))


def search(options: dict[str, Any]) -> pd.DataFrame:
    """Return the nodes, ranked by their likeness to the examples."""
    question = Question.read(options)
    graph, file = question.graph, options["examples"]
    given = _located(graph, spelled(list(options["example"]), graph.ids).tolist(), "--example")
    if file is not None:
        nodes = read_examples(file, options["example_column"], graph.ids)
        given = np.append(given, _located(graph, nodes, file))
    if not len(given):
        raise ValueError(f"{file} names no node of the graph, such as {graph.ids[0]!r}.")
    with question.fitted(options) as model:
        table = model.search(graph.ids[given])
    table = table if question.asked is None else table[table["node"].isin(question.asked)]
    return table[: options["top"]].round({"score": 4})


def _read(options: dict[str, Any]) -> Graph:
    return read_graph(**{key: options[key] for key in _READING if key in options})


def _spelled(graph: Graph) -> Graph:
    def text(label: Any) -> Any:
        return frozenset(map(str, label)) if isinstance(label, frozenset) else str(label)

    classes = pd.Index(list(map(text, graph.classes)), dtype=object)
    return replace(graph, ids=pd.Index(list(map(str, graph.ids)), dtype=str), classes=classes)


def _located(graph: Graph, nodes: Sequence[str] | pd.Index, source: File) -> np.ndarray:
    try:
        return graph.locate(nodes)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
