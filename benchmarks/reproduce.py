"""Reproduce the tables of Sadeghi and Giannakis, over every pair of test classes."""

from dataclasses import dataclass
from functools import cache, partial

import click
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
import robustopt_graph as graph
from cells import CELLS, TITLES, configured, shown
from robustopt_tail import DeepWalk, Node2Vec
from timing import table

PUBLISHED = {
    "DeepWalk": (16.06, 25.67, 14.52, 21.18),
    "node2vec": (15.15, 25.66, 12.98, 20.02),
    "GraphSAGE-Mean": (50.89, 53.12, 53.49, 55.01),
    "GraphSAGE-Pool": (48.53, 50.15, 51.02, 53.98),
    "SGC": (61.64, 75.67, 56.91, 65.67),
    "Meta-SGC": (56.06, 70.98, 63.86, 82.34),
    "Proposed": (67.27, 69.01, 70.59, 85.27),
}
PUBLISHED_BY_WIDTH = {
    1: (63.63, 65.27),
    4: (70.37, 70.83),
    8: (66.06, 72.34),
    16: (76.21, 78.86),
    32: (77.04, 81.36),
    64: (82.80, 82.65),
}

SUPPORT_ALONE = ro.Method(
    learner=partial(ro.MAML, lr=0.5),
    adaptation={"steps": 20, "adversary": None},
    training=ro.Training(steps=0),
)


@cache
def load(dataset):
    return graph.as_graph(graph.load_dataset(dataset))


@dataclass(frozen=True)
class Embedded:
    """A linear classifier on embeddings of random walks."""

    walks: DeepWalk

    @cache  # noqa: B019
    def prepare(self, data):
        x = torch.tensor(self.walks(data))
        return F.normalize(x - x.mean(0))

    def build(self, inputs, outputs):
        return nn.Linear(inputs.shape[1], outputs)


BASELINES = {
    "DeepWalk": Embedded(DeepWalk()),
    "node2vec": Embedded(Node2Vec()),
    "GraphSAGE-Mean": graph.GraphSAGE(),
    "GraphSAGE-Pool": graph.GraphSAGE(aggregator="pool"),
    "SGC": graph.SGC(hidden=None),
}


def cell(dataset, shots):
    config, data = configured("reference", dataset, shots), load(dataset)
    sampler, options = ro.build("samplers", config.sampler), {"episodes": config.episodes}
    report = ro.Report()
    for name, backbone in BASELINES.items():
        report |= ro.compare(data, backbone, sampler, {name: SUPPORT_ALONE}, **options)
    report |= config.run()
    names = {"meta-sgc": "Meta-SGC", "robust": "Proposed"}
    return {names.get(name, name): scores["accuracy"] for name, scores in report.scores.items()}


def with_range(scores, published):
    pairs = scores.mean(axis=1)
    return f"{shown(scores)} ({pairs.min():.0f} to {pairs.max():.0f}); *{published:.2f}*"


@click.group(help=__doc__)
def main():
    pass


@main.command()
def table1():
    """Every method on Cora and CiteSeer: ours, its range over pairs, and the published figure."""
    cells = [cell(*each) for each in CELLS]
    rows = [
        [name, *map(with_range, [each[name] for each in cells], published)]
        for name, published in PUBLISHED.items()
    ]
    gains = [shown(each["Proposed"] - each["Meta-SGC"], "+.1f") for each in cells]
    table(["Method", *TITLES], [*rows, ["Proposed − Meta-SGC", *gains]])


@main.command()
def table2():
    """The proposed method on CiteSeer after 100 updates, by hidden size."""

    def scores(hidden, shots):
        config = configured("reference", "citeseer", shots, hidden=hidden)
        config = config.replace(methods=["robust"], training=config.training.replace(steps=100))
        return config.run().scores["robust"]["accuracy"]

    rows = [
        [hidden, *map(with_range, (scores(hidden, 1), scores(hidden, 3)), published)]
        for hidden, published in PUBLISHED_BY_WIDTH.items()
    ]
    table(["Hidden size", "1-shot", "3-shot"], rows)


if __name__ == "__main__":
    main()
