"""The default model, in the user's own ids and labels."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import robustopt as ro
from robustopt_graph.backbones.hop_mix import HopMix
from robustopt_graph.fewshot import saving
from robustopt_graph.fewshot.classifier import Classifier
from robustopt_graph.fewshot.prior import train_prior
from robustopt_graph.fewshot.probe import Probe
from robustopt_graph.files.tables import File
from robustopt_graph.graph import Graph, as_graph

Labels: TypeAlias = Mapping[Any, Any] | pd.Series
"""The label of each of some nodes."""


def fit(
    data: Any, labels: Labels | None = None, *, seed: int = 0, device: torch.device | str = "cpu"
) -> "FewShotModel":
    """Learn from a graph's known classes how to tell new ones apart. It needs no class at all.

    Args:
        data: Anything that `as_graph` takes. In a PyG ``Data``, ``y == -1`` means unlabelled.
        labels: The known labels by node, in place of those that the graph holds.
        seed: Decides the training episodes.
        device: Where to train and predict.
    """
    graph, device = as_graph(data), ro.available(device)
    if labels is not None:
        graph = graph.labelled(_spread(graph, *_pairs(graph, labels)))
    views = HopMix().prepare(graph).to(device)
    return FewShotModel(graph, views, train_prior(graph, views, seed))


class FewShotModel:
    """What `fit` returns.

    Attributes:
        graph: The graph that it predicts on.
    """

    def __init__(self, graph: Graph, views: Tensor, prior: dict[str, Tensor]) -> None:
        self.graph = graph
        self.classifier = Classifier(graph, views, prior, cache(partial(Probe, graph)))

    def predict(
        self,
        support: Labels | None = None,
        nodes: Iterable[Any] | None = None,
        *,
        transductive: bool = False,
    ) -> pd.DataFrame:
        """Return the columns ``node``, ``label`` and ``confidence``, in the order of ``nodes``.

        Args:
            support: Examples of the classes to choose from, as ``{node: label}``. A single class
                competes with the known ones, and with no support the known ones are the choice.
            nodes: Ids or a mask. By default, every node that has no label and is no example.
            transductive: Let the nodes also inform each other's labels. It helps if all of them
                belong to the classes on offer.
        """
        graph = self.graph
        examples, y, classes = self.examples(support)
        if nodes is None:
            queries = np.setdiff1d(np.flatnonzero(graph.y < 0), examples, assume_unique=True)
        else:
            queries = graph.locate(nodes)
        given = pd.Index(examples).get_indexer(queries)
        label, confidence, asked = y[given], np.ones(len(queries)), given < 0
        if asked.any():
            chances = self.classifier.probabilities(examples, y, queries[asked], transductive)
            confidence[asked], label[asked] = (part.numpy() for part in chances.max(1))
        columns = {"node": graph.ids[queries], "label": classes[label], "confidence": confidence}
        return pd.DataFrame(columns)

    def examples(self, support: Labels | None) -> tuple[np.ndarray, np.ndarray, pd.Index]:
        """Return the examples' positions, their classes as 0, 1, ... and those classes' labels."""
        graph = self.graph
        nodes, labels = _pairs(graph, {} if support is None else support)
        if support is not None and not len(nodes):
            raise ValueError("The support set is empty. Give examples as {node: label}.")
        if len(set(labels)) < 2:
            known = np.setdiff1d(np.flatnonzero(graph.y >= 0), nodes, assume_unique=True)
            nodes = np.concatenate([nodes, known])
            labels = np.concatenate([labels, graph.labels[known]])
        order = nodes.argsort()
        y, classes = pd.factorize(labels[order])
        if len(classes) < 2:
            raise ValueError(
                f"There are examples of {len(classes)} class(es), and a choice needs two. Add "
                "some of another class, such as `other`."
            )
        return nodes[order], y, pd.Index(classes, dtype=object, tupleize_cols=False).infer_objects()

    def on(self, data: Any) -> "FewShotModel":
        """Return this model on the graph after it has grown or changed, without training again.

        Nodes that the new graph leaves unlabelled keep the labels that they had here.
        """
        old, new = self.graph, as_graph(data)
        before = pd.Series(old.labels).reindex(old.ids.get_indexer(new.ids))
        new = new.labelled(np.where(new.y < 0, before, new.labels))
        views = HopMix().prepare(new).to(self.classifier.views.device)
        return FewShotModel(new, views, self.classifier.prior)

    def save(self, path: File) -> None:
        """Write the model, with its graph, to one safetensors file."""
        saving.save(path, self.graph, self.classifier.views, self.classifier.prior)


def load(path: File, *, device: torch.device | str = "cpu") -> FewShotModel:
    """Read what `FewShotModel.save` wrote. Reading runs no code."""
    graph, views, prior = saving.load(path)
    return FewShotModel(graph, views.to(ro.available(device)), prior)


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
