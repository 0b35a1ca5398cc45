"""Meta-learn the graph model's defences across graphs, against attacks that know them.

No label is read. The classes are clusters that the undefended model finds in a whole graph, and
the defended one has to find them in a thinned and attacked sample. The citation graphs are left
out, as tests. It writes the defence that the package ships.
"""

import json
from pathlib import Path

import click
import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from sklearn.cluster import KMeans
from tqdm import trange

import labelled_graphs
import robustopt as ro
import robustopt_graph as graph
from robustopt_graph import defence
from robustopt_graph.backbones.hop_mix import Views
from robustopt_graph.evaluation.attacks import Attacker, flipped
from robustopt_graph.propagation import WeightedStep, as_tensor, hops, step_of
from robustopt_graph.prototypes import soft_error
from robustopt_graph.reduction import features_of

SOURCES = ["coauthor-cs", "facebook", "blogcatalog", "computers"] * 2
SOURCES += ["actor", "chameleon", "digits", "minesweeper", "twitch"]
UNTRAINED = {"log_knee": -7.0, "gates": np.zeros((3, 2, 2)).tolist()}
"""The gates are open, and the knee lies under the faintest shift."""
ATTACKED = {"log_knee": 0.25, "gates": 0.25}
"""The attacked tasks' share of the loss. For the gates it sets the price in clean accuracy."""
EPISODES = graph.Episodes(queries=10)


def clustered(name):
    """Return the graph with ten clusters in place of its classes."""
    data, backbone = labelled_graphs.load(name), graph.HopMix(defence=UNTRAINED)
    views = backbone.prepare(data)
    z = backbone.build(views, 2).embed(views).detach()
    return data.labelled(KMeans(10, n_init=2, random_state=0).fit_predict(z))


def sample(data, rng):
    """Return a patch of each of five clusters, with fewer edges and words, and some noise."""
    degree = np.exp(rng.uniform(np.log(2.5), np.log(8)))
    members = data.y[:, None] == rng.permutation(np.flatnonzero(np.bincount(data.y) >= 50))[:5]
    seeds = members * (rng.random(members.shape) < 12 / members.sum(0))
    near = sum(hops(step_of(data), torch.tensor(seeds).float(), 6)).numpy()
    near = near / np.sqrt(data.degree + 1)[:, None] + 1e-9 * rng.random(near.shape)
    places = np.argsort(-near * members, axis=0)[:300]
    nodes = np.sort(places[np.take_along_axis(members, places, 0)])

    links = data.adjacency[nodes][:, nodes]
    edges = np.stack(sp.triu(links).nonzero())
    # Edges between hubs go first, so that few nodes lose their last.
    order = np.argsort(rng.random(edges.shape[1]) * np.sqrt(links.sum(1)[edges].min(0)))
    edges = edges[:, order[: int(len(nodes) * degree / 2)]]
    patch = graph.Graph.of(edges, pd.RangeIndex(len(nodes)), thinned(data.features[nodes], rng))
    return flipped(patch, rng.uniform(0, 0.25), rng.integers(2**32)).labelled(data.y[nodes])


def thinned(x, rng):
    """Keep 6 to 60 words a node. Half of the samples get counts, which the sources lack."""
    if not sp.issparse(x):
        return x
    x = x[:, np.argsort(-np.bincount(x.indices))[:1000]]
    words = np.exp(rng.uniform(np.log(6), np.log(60)))
    x.data *= rng.random(x.nnz) < words * x.shape[0] / x.nnz
    x.data *= rng.geometric(rng.choice([1, 0.5]), x.nnz)
    return x


def shift(backbone, adapter, data, tasks, rng):
    """Return the graph under the spread that does the most harm before a refit."""
    encoder, shifts = backbone.encoder(data, features_of(data), None), Attacker(backbone, data)
    graphs = (each for name, each in shifts.shifted(adapter, tasks, 0.04) if "own" in name)
    return max(graphs, key=lambda each: error(adapter, tasks, backbone.encoded(encoder, each)))


def rewire(backbone, adapter, data, tasks, rng):
    """One attack in four is transferred, so that hiding the gradient earns a gate nothing."""
    sources = list(Attacker(backbone, data).sources(adapter, tasks))
    _, attacker, victim = sources[int(rng.random() < 0.25)]
    return attacker.rewired(victim, tasks, 0.05)


def fitted(learned, data):
    """Return the views after a fit to this graph, with a gradient in the defence."""
    x = features_of(data)
    step = WeightedStep(data.edge_index, torch.tensor(data.weighted.data), len(data))
    return Views(data, x, learned)(as_tensor(x).to_dense(), step)


def error(adapter, tasks, views):
    return adapter.meta_loss(tasks.map_inputs(lambda nodes: views[nodes]))


@ro.seeded(0)
def train(numbers, part, attack, sources, steps, rate):
    """Return the numbers after one part of them is trained. Each step attacks a new sample."""
    rng, learned = np.random.default_rng(0), defence.Defence.of(numbers)
    weights = getattr(learned, part).requires_grad_()
    adam = torch.optim.Adam([weights], rate, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
    learner = graph.ProtoMAML(graph.HopMix().build(None, 2))
    adapter = ro.AdversarialAdapter(learner, soft_error, steps=0, adversary=None)
    for step in trange(steps, desc=part):
        data = sample(sources[step % len(sources)], rng)
        tasks = EPISODES.source(data, list(data.classes))(400, rng)
        loss = error(adapter, tasks, fitted(learned, data))
        tasks = EPISODES.source(data, rng.permutation(data.classes)[:2].tolist())(50, rng)
        attacked = attack(graph.HopMix(defence=learned.numbers()), adapter, data, tasks, rng)
        loss = loss.lerp(error(adapter, tasks, fitted(learned, attacked)), ATTACKED[part])
        adam.zero_grad()
        loss.backward(inputs=[weights])
        torch.nn.utils.clip_grad_norm_(weights, 0.02, error_if_nonfinite=True)
        adam.step()
        schedule.step()
    return learned.numbers()


@click.command(help=__doc__)
@click.option("--steps", default=182, show_default=True, help="For the gates; the knee gets half.")
def main(steps):
    graphs = {name: clustered(name) for name in dict.fromkeys(SOURCES)}
    sources = [graphs[name] for name in SOURCES]
    words = [each for each in sources if sp.issparse(each.features)]
    numbers = train(UNTRAINED, "log_knee", shift, words, steps // 2, 0.3)
    numbers = train(numbers, "gates", rewire, sources, steps, 0.08)
    Path(defence.__file__).with_suffix(".json").write_text(json.dumps(numbers) + "\n")


if __name__ == "__main__":
    main()
