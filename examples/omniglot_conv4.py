"""Plain and robust MAML with Conv4 on Omniglot: 5-way 1-shot, on the evaluation alphabets."""

import math
import os
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image
from torch import nn

import robustopt as ro

WAYS, DRAWINGS = 5, 20


def load(archive):
    """Return the drawings of each role as ``[characters, 20, 1, 28, 28]``, with ink near 1."""
    with zipfile.ZipFile(archive) as files:

        def read(folder):
            names = sorted(n for n in files.namelist() if folder in n and n.endswith(".png"))
            images = [Image.open(files.open(name)).convert("L") for name in names]
            pixels = np.stack([image.resize((28, 28), Image.LANCZOS) for image in images])
            return 1 - torch.tensor(pixels).view(-1, DRAWINGS, 1, 28, 28) / 255

        background, test = read("images_background/"), read("images_evaluation/")
    # A rotated character counts as a new one.
    train = torch.cat([background[:-100].rot90(turns, (3, 4)) for turns in range(4)])
    return {"train": train, "validation": background[-100:], "test": test}


class Characters:
    """The sampler: one support and one query drawing for each of five characters."""

    def splits(self, data, rng):
        sources = {role: partial(self.draw, drawings) for role, drawings in data.items()}
        return [ro.Split(**sources, outputs=WAYS)]

    def draw(self, drawings, count, rng):
        characters = np.stack([rng.choice(len(drawings), WAYS, False) for _ in range(count)])
        support, query = rng.random((DRAWINGS, count, WAYS)).argsort(axis=0)[:2]
        y = torch.arange(WAYS).expand(count, WAYS)
        return ro.Tasks(drawings[characters, support], y, drawings[characters, query], y)


class Conv4:
    """The backbone: four strided convolutions, each with batch normalisation."""

    def prepare(self, data):
        return None

    def build(self, inputs, outputs, width=32):
        layers = []
        for channels in 1, width, width, width:
            layers.append(nn.Conv2d(channels, width, 3, stride=2, padding=1, bias=False))
            layers += [nn.BatchNorm2d(width, track_running_stats=False), nn.ReLU()]
        head = nn.Linear(4 * width, outputs)
        nn.init.zeros_(head.weight)
        return nn.Sequential(OrderedDict(body=nn.Sequential(*layers, nn.Flatten()), head=head))


@click.command(cls=ro.Command, help=__doc__)
@click.option(
    "--archive",
    type=click.Path(exists=True, dir_okay=False),
    default=Path(os.environ.get("ROBUSTOPT_DATA", "."), "omniglot/omniglot_png.zip"),
    help="A zip of images_background/ and images_evaluation/.",
)
@click.option("--steps", default=6000, show_default=True, help="Meta-updates.")
@click.option("--episodes", default=1000, show_default=True, help="Test tasks.")
@click.option("--plot", type=click.Path(dir_okay=False), help="Save the curves to this image.")
def main(archive, steps, episodes, plot):
    pixels = {"norm": math.inf, "scale": 1.0, "bounds": (0, 1)}
    attack = ro.NormBall(radius=0.06, steps=1, step_size=1.25, random_start=True, **pixels)
    robust = ro.Method(
        # Adapting the head alone is more accurate here than adapting every layer, and faster.
        learner=partial(ro.MAML, lr=0.1, adapted=["head"]),
        adaptation={"adversary": attack, "query_adversary": attack, "query_weight": 0.7},
        training=ro.Training(steps=steps, tasks=8, lr=0.003, validate_every=200),
    )
    measures = {
        f"linf attack={radius}": ro.AttackedAccuracy(radius=radius, **pixels)
        for radius in (0.03, 0.06, 0.1)
    }
    methods = {"plain": robust.ablations()["plain"], "robust": robust}
    report = ro.compare(
        load(archive), Conv4(), Characters(), methods, episodes=episodes, measures=measures
    )
    print(report)
    if plot:
        ro.plot(report, plot)


if __name__ == "__main__":
    main()
