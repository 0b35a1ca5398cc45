"""Few-shot toxicity prediction on Tox21: ten active and ten inactive molecules of a new assay.

A graph network meta-trains on seven assays and is validated on two. It is tested on the last three,
as is usual, beside logistic regression on fingerprints. The assays share their molecules, but the
test assays' labels never reach training. It needs rdkit: pip install "robustopt[chemistry]".
"""

import os
from functools import partial
from pathlib import Path

import click
import numpy as np
import pandas as pd
import torch
from rdkit import Chem, RDLogger
from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GraphConv, global_max_pool, global_mean_pool

import robustopt as ro

FILE = Path(os.environ.get("ROBUSTOPT_DATA", "."), "tox21/tox21.csv")
ELEMENTS = ["C", "N", "O", "S", "F", "Cl", "Br", "I", "P"]
SHOTS = 10


def as_graph(molecule, number):
    def describe(atom):
        return [
            *(atom.GetSymbol() == element for element in ELEMENTS),
            *(atom.GetDegree() == count for count in range(5)),
            *(atom.GetTotalNumHs() == count for count in range(4)),
            *(atom.GetIsAromatic(), atom.IsInRing(), atom.GetFormalCharge()),
        ]

    x = torch.tensor([describe(atom) for atom in molecule.GetAtoms()]).float()
    bonds = torch.tensor(Chem.GetAdjacencyMatrix(molecule)).nonzero().T
    return Data(x=x, edge_index=bonds, number=torch.tensor([number]))


class Assays:
    """The sampler: a task is one assay, with equally many active and inactive molecules."""

    def splits(self, data, rng):
        _, table = data
        parts = {
            "train": table.columns[:7],
            "validation": table.columns[7:9],
            "test": table.columns[9:],
        }
        sources = {role: partial(self.draw, data, assays) for role, assays in parts.items()}
        return [ro.Split(**sources, outputs=2)]

    def draw(self, data, assays, count, rng):
        (graphs, table), labels = data, torch.arange(2).repeat(SHOTS)

        def task(assay):
            classes = (np.flatnonzero(table[assay] == label) for label in (0, 1))
            chosen = np.stack([rng.choice(each, 2 * SHOTS, replace=False) for each in classes], 1)
            support, query = (
                Batch.from_data_list([graphs[n] for n in part]) for part in chosen.reshape(2, -1)
            )
            return support, labels, query, labels

        return [task(assay) for assay in rng.choice(assays, count)]


class Network(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.layers = nn.ModuleList(GraphConv(n, width) for n in (len(ELEMENTS) + 12, width, width))
        self.norm, self.head = (
            nn.BatchNorm1d(2 * width, track_running_stats=False),
            nn.Linear(2 * width, 2),
        )

    def forward(self, graph):
        x = graph.x
        for layer in self.layers:
            x = layer(x, graph.edge_index).relu()
        pooled = [pool(x, graph.batch) for pool in (global_mean_pool, global_max_pool)]
        return self.head(self.norm(torch.cat(pooled, 1)))


class Backbone:
    def prepare(self, data):
        return None

    def build(self, inputs, outputs):
        return Network()


def auc(adapter, tasks):
    pairs = zip(tasks.query_y, adapter.predict(tasks).diff()[..., 0], strict=True)
    return torch.tensor([100 * roc_auc_score(*pair) for pair in pairs])


def fingerprint_auc(fingerprints, adapter, tasks):
    """Score the baseline on the same tasks. It makes no use of the adapter."""

    def score(support, y, query, query_y):
        fitted = LogisticRegression().fit(fingerprints[support.number], y)
        return 100 * roc_auc_score(query_y, fitted.decision_function(fingerprints[query.number]))

    return torch.tensor([score(*task) for task in tasks])


@click.command(cls=ro.Command, help=__doc__)
@click.option("--file", type=click.Path(exists=True, dir_okay=False), default=FILE)
@click.option("--steps", default=400, show_default=True, help="Meta-updates.")
@click.option("--episodes", default=300, show_default=True, help="Test tasks.")
@click.option("--seed", default=0, show_default=True)
def main(file, steps, episodes, seed):
    RDLogger.DisableLog("rdApp.*")
    table = pd.read_csv(file)
    molecules = table["smiles"].map(Chem.MolFromSmiles).dropna()
    table = table.filter(regex="^[NS]R-").loc[molecules.index]
    fingerprints = np.stack([*map(GetMorganGenerator(2).GetFingerprintAsNumPy, molecules)])
    data = [as_graph(molecule, number) for number, molecule in enumerate(molecules)], table

    robust = ro.Method(
        learner=partial(ro.MAML, lr=0.05, adapted=["head"]),
        training=ro.Training(
            steps=steps, tasks=6, validate_every=50, validation_tasks=min(100, episodes)
        ),
        selection=auc,
    )
    methods = {"plain MAML": robust.ablations()["plain"], "robust": robust}
    measures = {"AUC": auc, "fingerprints": partial(fingerprint_auc, fingerprints)}
    report = ro.compare(
        data, Backbone(), Assays(), methods, episodes=episodes, measures=measures, seed=seed
    )
    rows = {"fingerprints": report.scores["robust"]["fingerprints"]}
    rows |= {name: scores["AUC"] for name, scores in report.scores.items()}
    print(ro.Report({name: {"AUC": scores} for name, scores in rows.items()}))


if __name__ == "__main__":
    main()
