"""The default model with few, some and many labels, beside the best of five simple baselines.

Each graph is scored with priors that never saw it.
"""

from collections import defaultdict

import click
import numpy as np

import labelled_graphs
import robustopt as ro
from pool_prior import held_out_prior, prepared
from robustopt_graph.fewshot.panel import Panel
from robustopt_graph.fewshot.pool import Pool
from simple_baselines import Baselines
from timing import table

SPLITS = {3: 5, 20: 3, 0.5: 1}
"""The number of random splits, by labels a class or by share."""
TITLES = "3 a class", "20 a class", "Half"
KINDS = "untrained", "plain", "robust"


def baselines(data):
    """Return 100 for each right answer, by labels and split, and then by baseline."""
    models, found = Baselines(data), {}
    for labels, seed, examples, tests in splits(data):
        guesses = models.predictions(examples, data.y[examples], tests)
        found[labels, seed] = {k: 100.0 * (v == data.y[tests]) for k, v in guesses.items()}
    return found


def splits(data):
    for labels, count in SPLITS.items():
        for seed in range(count):
            yield labels, seed, *labelled_graphs.split(data.y, labels, np.random.default_rng(seed))


def measure(name):
    """Return ``[splits, tests]`` by labels and method, and the confidence on coin flips."""
    data, found = labelled_graphs.load(name), defaultdict(list)
    _, spaces, z = prepared(data)
    pools = {kind: Pool.of(held_out_prior(name, kind)) for kind in KINDS}

    def chances(examples, y, tests):
        # This is what `predict` does with a support set, but the priors share the experts.
        panel = Panel(spaces, z, examples, y)
        task, scores = (*panel.held_out(), panel.traits, panel.crowd()), panel(tests)
        found = {kind: pool.decide(*task) for kind, pool in pools.items()}
        return {kind: (scores @ w + b).softmax(-1) for kind, (w, b) in found.items()}

    for (labels, _), each in baselines(data).items():
        for method, right in each.items():
            found[labels, "baseline", method].append(right)
    for labels, _, examples, tests in splits(data):
        for kind, each in chances(examples, data.y[examples], tests).items():
            found[labels, kind].append(100.0 * (each.argmax(1).numpy() == data.y[tests]))
            found[labels, kind, "confidence"].append(100 * each.amax(1).numpy())
    rng = np.random.default_rng(0)
    for shots in [3] * 12 + [20] * 3:
        nodes = rng.permutation(len(data))[:500]
        flips = chances(nodes[: 2 * shots], np.arange(2 * shots) % 2, nodes[100:])
        found["coin", shots].append(flips["robust"].amax(1).numpy())
    return {key: np.array(rows) for key, rows in found.items()}


def best(found, labels):
    return max((v for k, v in found.items() if k[:2] == (labels, "baseline")), key=np.mean)


def cell(found, labels):
    right = found[labels, "robust"]
    lead = right - best(found, labels)
    mean, half = ro.interval(lead if len(lead) > 1 else lead.reshape(-1, 1))
    confidence = found[labels, "robust", "confidence"].mean()
    return f"{right.mean():.1f} ({mean:+.1f} ± {half:.1f}), {confidence:.0f}"


def summary(graphs, labels, kind):
    leads = [(each[labels, kind] - best(each, labels)).mean() for each in graphs]
    gaps = [abs((each[labels, kind, "confidence"] - each[labels, kind]).mean()) for each in graphs]
    mean, half = ro.interval(np.array(leads)[:, None])
    return f"{mean:+.1f} ± {half:.1f}; {min(leads):+.1f}; {max(gaps):.0f}"


def coins(found):
    return " / ".join(f"{found['coin', shots].mean():.2f}" for shots in (3, 20))


@click.command(help=__doc__)
@click.argument("graphs", nargs=-1, type=click.Choice(labelled_graphs.NAMES))
def main(graphs):
    found = {name: measure(name) for name in graphs or labelled_graphs.NAMES}
    rows = [[name, *(cell(each, n) for n in SPLITS), coins(each)] for name, each in found.items()]
    table(["Graph", *TITLES, "Coin flips"], rows)
    if len(found) > 1:
        rows = [[kind, *(summary(found.values(), n, kind) for n in SPLITS)] for kind in KINDS]
        table(["Prior", *TITLES], rows)


if __name__ == "__main__":
    main()
