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
from robustopt_graph.fewshot.search import search
from robustopt_graph.fewshot.spaces import prepare
from robustopt_graph.files.tables import File
from robustopt_graph.graph import Graph, as_graph
from robustopt_graph.limits import require_memory

Labels: TypeAlias = Mapping[Any, Any] | pd.Series
"""The label of each of some nodes."""


def fit(
    data: Any, labels: Labels | None = None, *, seed: int = 0, device: torch.device | str = "cpu"
) -> "FewShotModel":
    """Prepare a graph for labelling, and learn from its known classes. It needs none.

    Args:
        data: Anything that `as_graph` takes. In a PyG ``Data``, ``y == -1`` means unlabelled.
        labels: The known labels by node, in place of those that the graph holds.
        seed: Decides the training episodes.
        device: Where to train and embed. The experts run on the CPU.
    """
    graph, device = as_graph(data), ro.available(device)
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
    ) -> pd.DataFrame:
        """Return the columns ``node``, ``label`` and ``confidence``, in the order of ``nodes``.

        Args:
            support: Examples of the classes to choose from, as ``{node: label}``. A single class
                competes with the known ones, and with no support the known ones are the choice.
            nodes: Ids or a mask. By default, every node that has no label and is no example.
            transductive: Let the nodes also inform each other's labels. It helps if all of them
                belong to the classes on offer.
            with_known: Let the known classes compete with those of the support.
        """
        examples, queries = self._task(support, nodes, with_known)
        label, confidence = np.empty(len(queries), int), np.empty(len(queries))
        for rows, chances in self._chances(examples, queries, transductive):
            label[rows], confidence[rows] = chances.argmax(1), chances.max(1)
        ids, labels = self.graph.ids[queries], examples.classes[label]
        return pd.DataFrame({"node": ids, "label": labels, "confidence": confidence})

    def predict_proba(
        self,
        support: Labels | None = None,
        nodes: Iterable[Any] | None = None,
        *,
        transductive: bool = False,
        with_known: bool = False,
    ) -> pd.DataFrame:
        """Return a row for each node, by id, and a column for each class. See `predict`."""
        examples, queries = self._task(support, nodes, with_known)
        require_memory("A table of every probability", len(queries) * len(examples.classes))
        table = np.empty((len(queries), len(examples.classes)), np.float32)
        for rows, chances in self._chances(examples, queries, transductive):
            table[rows] = chances
        ids = self.graph.ids[queries].rename("node")
        return pd.DataFrame(table, ids, examples.classes, copy=False)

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
        return search(self, examples, top)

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
        if nodes is not None:
            return examples, self.graph.locate(nodes)
        unlabelled = np.flatnonzero(self.graph.y < 0)
        return examples, np.setdiff1d(unlabelled, examples.nodes, assume_unique=True)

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
        old, new = self.graph, as_graph(data)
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
        if pd.isna(label) is not True and found.setdefault(position, label) != label:
            raise ValueError(f"Node {node!r} is labelled both {found[position]!r} and {label!r}.")
    return np.fromiter(found, int), np.fromiter(found.values(), object)


def _spread(graph: Graph, nodes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    every = np.full(len(graph), None)
    every[nodes] = labels
    return every
