"""Compares methods with the training-free baseline, on the same episodes."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

import robustopt as ro
from robustopt_graph.backbones.prepared import Prepared
from robustopt_graph.backbones.smoothed import Smoothed
from robustopt_graph.episodes import Episodes
from robustopt_graph.evaluation.default import Default, Pooled
from robustopt_graph.evaluation.measures import edge_measures, graph_measures
from robustopt_graph.fewshot.prior import FEWEST, METHOD, AllKnownClasses, classes_with
from robustopt_graph.prototypes import ProtoMAML
from robustopt_graph.reduction import features_of
from robustopt_io import Graph, as_graph

log = logging.getLogger(__name__)

_DEPTHS = 0, 1, 2, 4, 8, 16
_CLASS_MEANS = ro.Method(
    learner=ProtoMAML,
    adaptation={"steps": 0, "adversary": None, "query_adversary": None},
    training=ro.Training(steps=0),
)


def evaluate(
    data: Any,
    sampler: Episodes | None = None,
    backbone: ro.Backbone | None = None,
    methods: Mapping[str, ro.Method] | None = None,
    *,
    robustness: bool = False,
    edge_attack: bool = False,
    seed: int = 0,
    **options: Any,
) -> ro.Report:
    """Test the default model, or other methods, on many splits of a graph's classes.

    The first row is `Smoothed` at the depth and weighting that score best on each measure, chosen
    with hindsight. The second is the features alone.

    Args:
        data: Anything that `as_graph` takes.
        sampler: The splits and their episodes; by default, 2-way 1-shot with 10 queries a class.
        backbone: The model of ``methods``.
        methods: The rows to compare, in place of the default model.
        robustness: Also measure attacks, wrong labels, and accuracy by degree and by distance.
        edge_attack: Also measure adversarial edge flips, which is slow.
        seed: Decides everything random.
        **options: Keywords of `robustopt.compare`, such as ``episodes`` and ``device``.
    """
    if (backbone is None) != (methods is None):
        raise ValueError("Give a backbone and its methods, or neither.")
    graph, episodes = as_graph(data), sampler or Episodes(queries=10)
    if backbone is None:
        graph = _without_small_classes(graph, max(episodes.shots + episodes.queries, FEWEST))

    def run(model: ro.Backbone, splits: Any, rows: Any, **more: Any) -> ro.Report:
        prepared = Prepared.of(model, graph, seed)
        measures = dict(options.get("measures") or {})
        if robustness:
            # Each backbone has inputs of its own, so attacks on them compare only within one.
            own = model is backbone
            found = ro.robustness_measures(episodes.shots)
            measures |= {k: v for k, v in found.items() if own or k.startswith("wrong labels")}
            measures |= graph_measures(graph, prepared, seed)
        if isinstance(model, Default):
            labels = {k: v for k, v in measures.items() if k.startswith("wrong labels")}
            measures |= {k: Pooled(v, prepared.inputs) for k, v in labels.items()}
            measures["accuracy"] = Pooled(ro.accuracy, prepared.inputs)
            measures["transductive"] = Pooled(ro.accuracy, prepared.inputs, transductive=True)
        if edge_attack:
            measures |= edge_measures(graph, model)
        settings = {**options, **more, "measures": measures, "seed": seed}
        return ro.compare(graph, prepared, splits, rows, **settings)

    if backbone is None:
        report = run(Default(), AllKnownClasses(episodes), {"default": METHOD})
        transductive = report.scores["default"].pop("transductive")
        report.scores["default, transductive"] = {"accuracy": transductive}
    else:
        report = run(backbone, episodes, methods)
    weightings = (
        [False, True] if graph.features is not None and sp.issparse(features_of(graph)) else [False]
    )
    variants = [Smoothed(hops=depth, tfidf=each) for depth in _DEPTHS for each in weightings]
    found = [run(each, episodes, {"": _CLASS_MEANS}, output=None).scores[""] for each in variants]
    best, alone = (
        {name: max((each[name] for each in among), key=np.nansum) for name in found[0]}
        for among in (found, found[: len(weightings)])
    )
    return ro.Report({"baseline": best, "features alone": alone}) | report


def _without_small_classes(graph: Graph, nodes: int) -> Graph:
    if small := graph.classes.difference(classes_with(graph, nodes), sort=False).tolist():
        log.warning(
            "These classes have under %d labelled nodes, and are left out: %s", nodes, small
        )
    return graph.without(small)
