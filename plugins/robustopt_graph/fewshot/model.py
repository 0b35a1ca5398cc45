"""The default model, in the user's own ids and labels."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import robustopt as ro
from robustopt_graph.fewshot import saving
from robustopt_graph.fewshot.classifier import Classifier
from robustopt_graph.fewshot.estimate import Estimate, Examples, estimate
from robustopt_graph.fewshot.regression import Regression
from robustopt_graph.fewshot.search import search
from robustopt_graph.fewshot.spaces import prepare
from robustopt_graph.fewshot.targets import (
    are_sets,
    as_numbers,
    chosen_sets,
    members,
    refuse_measurements,
)
from robustopt_graph.limits import require_memory
from robustopt_io import File, Graph, as_graph

Labels: TypeAlias = Mapping[Any, Any] | pd.Series
"""The label of each of some nodes."""


def fit(
    data: Any,
    labels: Labels | None = None,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    directed: bool = False,
) -> "FewShotModel":
    """Prepare a graph for labelling, and learn from its known classes. It needs none.

    Args:
        data: Anything that `as_graph` takes. In a PyG ``Data``, ``y == -1`` means unlabelled.
        labels: The known labels by node, in place of those that the graph holds.
        seed: Decides the training episodes.
        device: Where to train and embed. The experts run on the CPU.
        directed: Keep the edges' directions, as evidence of their own.

    Examples:
        >>> model = robustopt_graph.fit(networkx.karate_club_graph())
        >>> model.predict({0: "teacher", 33: "officer"}, nodes=[4, 26]).label.tolist()
        ['teacher', 'officer']
    """
    graph, device = as_graph(data, directed=directed), ro.available(device)
    if labels is not None:
        graph = graph.labelled(_spread(graph, *_pairs(graph, labels)))
    views, spaces = prepare(graph)
    return FewShotModel(Classifier(graph, views.to(device), {}, lambda: spaces).trained(seed))


class FewShotModel:
    """What `fit` returns.

    Attributes:
        graph: The graph that it predicts on.
    """

    def __init__(self, classifier: Classifier) -> None:
        self.graph, self.classifier = classifier.graph, classifier

    @property
    def embeddings(self) -> Tensor:
        """Each node's mixed views at unit length, ``[nodes, width]``. No view reads a label."""
        return self.classifier.embeddings

    def predict(
        self,
        support: Labels | None = None,
        nodes: Iterable[Any] | None = None,
        *,
        transductive: bool = False,
        with_known: bool = False,
        explain: bool = False,
    ) -> pd.DataFrame:
        """Return the columns ``node``, ``label`` and ``confidence``, in the order of ``nodes``.

        Where the labels are sets, so is each prediction, of the labels that are likelier than not.

        Args:
            support: Examples of the classes to choose from, as ``{node: label}``. A single class
                competes with the known ones, and with no support the known ones are the choice.
            nodes: Ids or a mask. By default, every node of the examples' kinds that has no label.
            transductive: Let the nodes also inform each other's labels. It helps if all of them
                belong to the classes on offer.
            with_known: Let the known classes compete with those of the support.
            explain: Add the columns ``examples``, those of the label that weighed most, and
                ``evidence``, which says whether features or links decided.
        """
        if are_sets(self._given(support)[1]):
            if explain:
                raise ValueError("Reasons are given for classes, and not for sets of labels.")
            return chosen_sets(self.predict_proba(support, nodes))
        examples, queries = self._task(support, nodes, with_known)
        label, confidence = np.empty(len(queries), int), np.empty(len(queries))
        for rows, chances in self._chances(examples, queries, transductive):
            label[rows], confidence[rows] = chances.argmax(1), chances.max(1)
        ids, labels = self.graph.ids[queries], examples.classes[label]
        table = pd.DataFrame({"node": ids, "label": labels, "confidence": confidence})
        return table.assign(**self._reasons(examples, queries, label)) if explain else table

    def predict_proba(
        self,
        support: Labels | None = None,
        nodes: Iterable[Any] | None = None,
        *,
        transductive: bool = False,
        with_known: bool = False,
    ) -> pd.DataFrame:
        """Return a row for each node, by id, and a column for each class. See `predict`.

        Where the labels are sets, each column is a probability of its own, so a row need not add
        up to 1.
        """
        given, labels = self._given(support)
        if are_sets(labels):
            targets, names = members(labels)
            ids, table = self._regressed(given, targets, nodes, Regression.probabilities)[1:]
            return pd.DataFrame(table, ids.rename("node"), names, copy=False)
        examples, queries = self._task(support, nodes, with_known)
        require_memory("A table of every probability", len(queries) * len(examples.classes))
        table = np.empty((len(queries), len(examples.classes)), np.float32)
        for rows, chances in self._chances(examples, queries, transductive):
            table[rows] = chances
        ids = self.graph.ids[queries].rename("node")
        return pd.DataFrame(table, ids, examples.classes, copy=False)

    def regress(
        self, support: Labels | None = None, nodes: Iterable[Any] | None = None
    ) -> pd.DataFrame:
        """Predict a number, and return the columns ``node``, ``value``, ``low`` and ``high``.

        The last two bound a 90% interval, which holds for nodes like the examples.

        Args:
            support: The known values, as ``{node: number}``; by default, the graph's labels.
            nodes: As for `predict`.
        """
        given, labels = self._given(support)
        fitted, ids, table = self._regressed(
            given, as_numbers(labels)[:, None], nodes, Regression.values
        )
        value, half = table[:, 0], fitted.half_width() * ~ids.isin(self.graph.ids[given])
        return pd.DataFrame(
            {"node": ids, "value": value, "low": value - half, "high": value + half}
        )

    def suspects(self, labels: Labels | None = None) -> pd.DataFrame:
        """Rank given labels by how likely they are to be wrong, the likeliest first.

        Each is judged by experts that did not see it, so a class's only example is left out.

        Args:
            labels: The labels to check, as ``{node: label}``; by default, the graph's.

        Returns:
            The columns ``node``, ``label``, ``suggested`` and ``score``. The suggestion is the
            likeliest other class, and the score is its share of the two classes' probability.
        """
        nodes, y, classes, *_ = self.examples(labels)
        other, score = y.copy(), np.full(len(y), np.nan)
        for places, found in self.classifier.unseen(nodes, y):
            chances, own = found.double().numpy(), (np.arange(len(places)), y[places])
            given, chances[own] = chances[own], -1
            other[places], score[places] = (
                chances.argmax(1),
                1 / (1 + given / chances.max(1).clip(1e-300)),
            )
        columns = {"node": self.graph.ids[nodes], "label": classes[y], "suggested": classes[other]}
        table = pd.DataFrame({**columns, "score": score}).dropna(subset="score")
        return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)

    def estimate(
        self,
        support: Labels | None = None,
        *,
        transductive: bool = False,
        with_known: bool = False,
        seed: int = 0,
    ) -> Estimate | None:
        """Estimate the accuracy of `predict`, or return None if the labels are too few.

        With ten examples or more it holds them out in folds. With fewer, it treats known classes
        as new ones. Held-out labels are hidden from all training.
        """
        return estimate(self.classifier, self.examples(support, with_known), transductive, seed)

    def search(self, examples: Iterable[Any], top: int | None = None) -> pd.DataFrame:
        """Rank the other nodes by their likeness to some positive examples.

        Returns:
            The columns ``node`` and ``score``, best first, in at most ``top`` rows.
        """
        return search(self.graph, self.embeddings, examples, top)

    def examples(self, support: Labels | None, with_known: bool = False) -> Examples:
        """Return the examples of the classes on offer."""
        graph = self.graph
        nodes, labels = _pairs(graph, {} if support is None else support)
        if support is not None and not len(nodes):
            raise ValueError("The support set is empty. Give examples as {node: label}.")
        given, joined = len(nodes), with_known or len(set(labels)) < 2
        if joined:
            known = np.setdiff1d(np.flatnonzero(graph.y >= 0), nodes, assume_unique=True)
            nodes = np.concatenate([nodes, known])
            labels = np.concatenate([labels, graph.labels[known]])
        if are_sets(labels):
            raise ValueError("The labels are sets, which only predict and predict_proba take.")
        refuse_measurements(labels, "Call regress, or give them as text to make them classes.")
        order = nodes.argsort()
        y, found = pd.factorize(labels[order])
        if len(found) < 2:
            raise ValueError(
                f"There are examples of {len(found)} class(es), and a choice needs two. Add "
                "some of another class, such as `other`."
            )
        classes = pd.Index(found, dtype=object, tupleize_cols=False).infer_objects()
        new = np.bincount(y[order >= given], minlength=len(classes)) == 0
        return Examples(nodes[order], y, classes, new, partial=given == len(nodes))

    def _task(
        self, support: Labels | None, nodes: Iterable[Any] | None, with_known: bool
    ) -> tuple[Examples, np.ndarray]:
        examples = self.examples(support, with_known)
        return examples, self._queries(examples.nodes, nodes)

    def _queries(self, given: np.ndarray, nodes: Iterable[Any] | None) -> np.ndarray:
        if nodes is not None:
            return self.graph.locate(nodes)
        unlabelled = np.flatnonzero((self.graph.y < 0) & self.graph.alike(given))
        return np.setdiff1d(unlabelled, given, assume_unique=True)

    def _given(self, support: Labels | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the support's nodes and labels, or else the graph's."""
        if support is not None:
            return _pairs(self.graph, support)
        (known,) = np.nonzero(self.graph.y >= 0)
        return known, self.graph.labels[known]

    def _regressed(
        self, given: np.ndarray, targets: np.ndarray, nodes: Iterable[Any] | None, output: Any
    ) -> tuple[Regression, pd.Index, np.ndarray]:
        """Return the fit, the queries' ids and their outputs. An example keeps its targets."""
        if len(given) < 3:
            raise ValueError(f"There are {len(given)} example(s), and this needs at least 3.")
        queries = self._queries(given, nodes)
        require_memory("A table of every target", len(queries) * targets.shape[1])
        fitted = Regression(self.classifier.spaces(), self.embeddings, given, targets)
        parts = (part.astype(targets.dtype) for part in output(fitted, queries))
        table, known = np.concatenate([targets[:0], *parts]), pd.Index(given).get_indexer(queries)
        table[known >= 0] = targets[known[known >= 0]]
        return fitted, self.graph.ids[queries], table

    def _reasons(
        self, examples: Examples, queries: np.ndarray, labels: np.ndarray
    ) -> dict[str, Any]:
        parts = list(self.classifier.reasons(*examples[:2], queries, labels, examples.new))
        chosen = [tuple(self.graph.ids[each]) for part in parts for each in part.examples]
        evidence = [each for part in parts for each in part.evidence.tolist()]
        for row in np.flatnonzero(np.isin(queries, examples.nodes)):
            chosen[row], evidence[row] = (self.graph.ids[queries[row]],), "its given label"
        return {"examples": chosen, "evidence": evidence}

    def _chances(
        self, examples: Examples, queries: np.ndarray, transductive: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield some rows of the result, and their probabilities. An example keeps its label."""
        nodes, y, classes, new, _ = examples
        given = pd.Index(nodes).get_indexer(queries)
        kept, asked = np.flatnonzero(given >= 0), np.flatnonzero(given < 0)
        for rows in np.array_split(kept, 1 + len(kept) // 10_000):
            yield rows, y[given[rows], None] == np.arange(len(classes))
        if len(asked):
            for chunk in self.classifier.chunks(nodes, y, queries[asked], transductive, new):
                yield asked[: len(chunk)], chunk.numpy()
                asked = asked[len(chunk) :]

    def on(self, data: Any) -> "FewShotModel":
        """Return this model on the graph after it has grown or changed, without training again.

        Nodes that the new graph leaves unlabelled keep the labels that they had here.
        """
        old, new = self.graph, as_graph(data, directed=self.graph.is_directed)
        before = pd.Series(old.labels).reindex(old.ids.get_indexer(new.ids))
        new = new.labelled(np.where(new.y < 0, before, new.labels))
        views, spaces = prepare(new, self.classifier.defence)
        views = views.to(self.classifier.views.device)
        return FewShotModel(replace(self.classifier, graph=new, views=views, spaces=lambda: spaces))

    def save(self, path: File) -> None:
        """Write the model, with its graph, to one safetensors file."""
        saving.save(path, self.classifier)


def load(path: File, *, device: torch.device | str = "cpu") -> FewShotModel:
    """Read what `FewShotModel.save` wrote. Reading runs no code."""
    return FewShotModel(saving.load(path, ro.available(device)))


def _pairs(graph: Graph, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the nodes, each once, and their labels."""
    if not hasattr(labels, "items") or isinstance(labels, pd.DataFrame):
        raise TypeError(f"Give labels as {{node: label}}, not as a {type(labels).__name__}.")
    pairs, found = list(labels.items()), dict[int, Any]()
    for position, (node, label) in zip(graph.locate([n for n, _ in pairs]), pairs, strict=True):
        label = label.item() if hasattr(label, "item") else label
        label = frozenset(label) if isinstance(label, set | list) else label
        if pd.isna(label) is not True and found.setdefault(position, label) != label:
            raise ValueError(f"Node {node!r} is labelled both {found[position]!r} and {label!r}.")
    return np.fromiter(found, int), np.fromiter(found.values(), object)


def _spread(graph: Graph, nodes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    every = np.full(len(graph), None)
    every[nodes] = labels
    return every
