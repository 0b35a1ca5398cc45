"""The default graph model under each attack on its edges or its raw features."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import click
import numpy as np

import robustopt as ro
import robustopt_graph as graph
from cells import shown
from defence_prior import UNTRAINED
from pool_prior import held_out_prior
from robustopt_graph.evaluation.attacks import Attacker, flipped
from robustopt_graph.evaluation.default import Default, Pooled
from robustopt_graph.evaluation.measures import rightness
from robustopt_graph.fewshot.prior import METHOD, AllKnownClasses
from timing import table


@dataclass
class Each:
    """A measure that keeps every attack's scores, and those of the worst."""

    attacks: partial
    scores: dict
    takes_indices = True

    def __call__(self, adapter, tasks):
        found = {
            name: rightness(adapter, tasks, inputs).mean(1)
            for name, inputs in self.attacks(adapter, tasks)
        }
        transferred = [scores for name, scores in found.items() if name.startswith("transfer")]
        worst = {"worst": min(found.values(), key=lambda scores: scores.mean())}
        if len(transferred) > 1:
            worst["worst transfer"] = min(transferred, key=lambda scores: scores.mean())
        for name, scores in (found | worst).items():
            self.scores[name].append(scores.numpy())
        return worst["worst"]


def measure(name, kind, pairs, seeds, defence):
    """Return ``[seeds × pairs, episodes]`` accuracies by attack."""
    data = graph.as_graph(graph.load_dataset(name))
    model = Default(pool=held_out_prior(name), defence=defence)
    attacker, scores = Attacker(model, data), defaultdict(list)
    if kind == "random":
        noisy = [(f"{s:.0%}", model.prepare(flipped(data, s, 0))) for s in (0.1, 0.25, 0.5)]
        attacks = partial(lambda *_: noisy)
    elif kind == "edges":
        attacks = partial(attacker.edges, share=0.05)
    else:
        attacks = partial(attacker.features, radius=0.04)
    sampler = AllKnownClasses(graph.Episodes(queries=10, max_splits=pairs))
    measures = {"accuracy": Pooled(ro.accuracy, model.prepare(data)), kind: Each(attacks, scores)}
    options = {"measures": measures, "episodes": 50, "progress": False}
    clean = []
    for seed in range(seeds):
        report = ro.compare(data, model, sampler, {"default": METHOD}, seed=seed, **options)
        clean += list(report.scores["default"]["accuracy"])
    return {attack: np.array(rows) for attack, rows in ({"none": clean} | scores).items()}


@click.command(help=__doc__)
@click.argument("kind", type=click.Choice(["edges", "features", "random"]))
@click.argument("datasets", nargs=-1, required=True)
@click.option("--pairs", default=6, show_default=True, help="Pairs of test classes for each seed.")
@click.option("--seeds", default=1, show_default=True)
@click.option("--untrained", is_flag=True, help="Use the defence as it is before its training.")
def main(kind, datasets, pairs, seeds, untrained):
    defence = UNTRAINED if untrained else None
    columns = [measure(name, kind, pairs, seeds, defence) for name in datasets]

    def cell(found, attack):
        if attack == "none":
            return shown(found[attack])
        if attack not in found:
            return ""
        return f"{found[attack].mean():.1f} ({shown(found[attack] - found['none'], '+.1f')})"

    attacks = dict.fromkeys(attack for found in columns for attack in found)
    table(["Attack", *datasets], [[a, *(cell(found, a) for found in columns)] for a in attacks])


if __name__ == "__main__":
    main()
