"""What the wrappers' defaults buy, beside plain MAML with as many inner updates, over seeds."""

import json
import os
import runpy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
import robustopt_graph as graph
from cells import shown
from timing import table

EXAMPLES = Path(__file__).parent.parent / "examples"
DECAYS = 0.3, 1.0
ROWS = "plain", "averaged", "sharpness", "robust"


@dataclass
class Perceptron:
    widths: tuple

    def prepare(self, data):
        return None

    def build(self, inputs, outputs):
        pairs = pairwise((*self.widths, outputs))
        return nn.Sequential(*(p for pair in pairs for p in (nn.Linear(*pair), nn.ReLU())))[:-1]


class Waves:
    def splits(self, data, rng):
        sources = dict.fromkeys(("train", "validation", "test"), self.draw)
        return [ro.Split(**sources, outputs=1, loss=F.mse_loss)]

    def draw(self, count, rng):
        size, phase = rng.uniform(0.1, 5, (count, 1, 1)), rng.uniform(0, np.pi, (count, 1, 1))
        x = rng.uniform(-5, 5, (2, count, 10, 1))
        x, y = (torch.tensor(array).float() for array in (x, size * np.sin(x + phase)))
        return ro.Tasks(x[0], y[0], x[1], y[1])


def maml(lr, inner, **training):
    training = ro.Training(**training)
    return ro.Method(
        learner=partial(ro.MAML, lr=lr), adaptation={"steps": inner}, training=training
    )


def attacks(*radii, **strength):
    return {f"{r:.0%}": ro.AttackedAccuracy(radius=r, **strength) for r in radii}


def citations(name):
    measures = attacks(0.05, 0.1, steps=1, restarts=0)  # That is exact on a linear model.
    parts = graph.load_dataset(name), graph.SGC(), graph.WalkEpisodes()
    return parts, maml(0.5, 5, steps=400, tasks=32), measures, 50


def digits():
    config = ro.Config.load(EXAMPLES / "quickstart.yaml")
    parts = [ro.build(f"{p}s", getattr(config, p)) for p in ("dataset", "backbone", "sampler")]
    return parts, config.rows()["robust"], attacks(*config.attacks, steps=1, restarts=0), 50


def omniglot(characters=None, width=32, steps=1200, lr=0.003):
    example = runpy.run_path(str(EXAMPLES / "omniglot_conv4.py"))
    data, sampler = example["load"](example["ARCHIVE"], characters)
    method = example["method"](steps, lr)
    return (data, example["Conv4"](width), sampler), method, attacks(0.05), 300


def clinc():
    """Embed the first 60 training sentences of each intent with a frozen encoder."""
    from transformers import pipeline

    rows = json.loads(Path(os.environ["ROBUSTOPT_DATA"], "clinc150/data_full.json").read_text())
    rows = [row for place, row in enumerate(rows["train"]) if place % 100 < 60]
    encoder = pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")

    def embed(texts):
        batch = encoder.tokenizer(texts, padding=True, return_tensors="pt")
        return (encoder.model(**batch)[0] * batch["attention_mask"][..., None]).sum(1)

    texts, intents = zip(*sorted(rows, key=lambda row: len(row[0])), strict=True)
    with torch.no_grad():
        x = torch.cat([embed(list(texts[n : n + 100])) for n in range(0, len(texts), 100)])
    parts = (F.normalize(x), intents), Perceptron((384, 128)), ro.Episodes(queries=4)
    return parts, maml(0.5, 3, steps=400, tasks=8, validate_every=50), attacks(0.1), 500


def sine():
    method = maml(0.01, 1, steps=1500, tasks=16, validate_every=100, validation_tasks=500)
    return (None, Perceptron((1, 40, 40)), Waves()), method, {}, 1000


SETTINGS = {
    "cora": partial(citations, "cora"),
    "citeseer": partial(citations, "citeseer"),
    "digits": digits,
    "clinc": clinc,
    "sine": sine,
    "omniglot": omniglot,
    "omniglot-864": partial(omniglot, 864, 24, 800, 0.005),
    "omniglot-60": partial(omniglot, 60, 24, 800, 0.005),
    "computers": partial(citations, "computers"),
}


def rows(parts, method, measures, episodes, seeds, decays):
    methods = method.ablations()
    plain = methods["plain"]
    methods["averaged"] = plain.replace(sharpness={"probability": 0})
    methods = {name: methods[name] for name in ROWS}
    if not isinstance(parts[2], graph.WalkEpisodes):  # That has no validation classes.
        unchosen = plain.training.replace(validate_every=plain.training.steps)
        methods["last"] = plain.replace(training=unchosen)
    methods |= {d: plain.replace(training=plain.training.replace(weight_decay=d)) for d in decays}
    options = {"episodes": episodes, "measures": measures, "progress": False}
    reports = [ro.compare(*parts, methods, seed=seed, **options) for seed in range(seeds)]
    runs = [report.scores for report in reports]

    def joined(name):
        """Class splits are the samples where there are several, and otherwise seeds."""
        found = np.stack([[run[name][measure] for run in runs] for measure in runs[0][name]])
        return found[:, :, 0] if found.shape[2] == 1 else found.mean(1)

    scores, sign = {name: joined(name) for name in methods}, 1 if measures else -1
    decayed = zip(*(scores.pop(decay) for decay in decays), strict=True)
    scores["decay"] = np.stack([max(each, key=lambda s: sign * s.mean()) for each in decayed])
    form = ".1f" if measures else ".3f"
    plain, means = scores.pop("plain"), [r.baselines["class mean"] for r in reports if r.baselines]
    last = scores.pop("last", plain)
    return [
        f"{np.mean(means):{form}}" if means else "none",
        *(" / ".join(f"{each.mean():{form}}" for each in row) for row in (last, plain)),
        *(" / ".join(shown(gain, f"+{form}") for gain in each - plain) for each in scores.values()),
    ]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SETTINGS)))
@click.option("--seeds", default=3, show_default=True)
@click.option("--decay", "decays", multiple=True, default=DECAYS, show_default=True)
def main(names, seeds, decays):
    torch.set_num_threads(1)
    gains = "Averaging", "Optimizer", "Both wrappers", "Best weight decay"
    found = ([name, *rows(*SETTINGS[name](), seeds, decays)] for name in names or SETTINGS)
    table(["Clean / attacked", "Class mean", "Plain, last weights", "Plain", *gains], found)


if __name__ == "__main__":
    main()
