"""What each wrapper adds to MAML on Omniglot: 5-way 1-shot, on the evaluation alphabets."""

import os
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image
from torch import nn

import robustopt as ro

DRAWINGS = 20
ARCHIVE = Path(os.environ.get("ROBUSTOPT_DATA", "."), "omniglot/omniglot_png.zip")


def load(archive, characters=None):
    """Return the drawings, with ink near 1, their characters, and a sampler of episodes.

    Training gets this many characters, or else all in four rotations. 100 others validate.
    """
    with zipfile.ZipFile(archive) as files:

        def read(folder):
            names = sorted(n for n in files.namelist() if folder in n and n.endswith(".png"))
            images = [Image.open(files.open(name)).convert("L") for name in names]
            pixels = np.stack([image.resize((28, 28), Image.LANCZOS) for image in images])
            return 1 - torch.tensor(pixels).view(-1, DRAWINGS, 1, 28, 28) / 255

        background, test = read("images_background/"), read("images_evaluation/")
    # A rotated character counts as a new one.
    train = torch.cat([background[:-100].rot90(turns, (3, 4)) for turns in range(4)])
    x = torch.cat([test, background[-100:], train[:characters]])
    held_out = list(range(len(test) + 100))
    sampler = ro.Episodes(
        queries=1, test_classes=held_out[:-100], validation_classes=held_out[-100:]
    )
    return (x.flatten(0, 1), torch.arange(len(x)).repeat_interleave(DRAWINGS)), sampler


@dataclass
class Conv4:
    """The backbone: four strided convolutions, each with batch normalisation."""

    width: int = 24

    def prepare(self, data):
        return None

    def build(self, inputs, outputs):
        layers, width = [], self.width
        for channels in 1, width, width, width:
            layers.append(nn.Conv2d(channels, width, 3, stride=2, padding=1, bias=False))
            layers += [nn.BatchNorm2d(width, track_running_stats=False), nn.ReLU()]
        head = nn.Linear(4 * width, outputs)
        nn.init.zeros_(head.weight)
        return nn.Sequential(OrderedDict(body=nn.Sequential(*layers, nn.Flatten()), head=head))


def method(steps, lr=0.005):
    # Adapting the head alone is more accurate here than adapting every layer, and faster.
    training = ro.Training(steps=steps, tasks=8, lr=lr, validate_every=100, validation_tasks=200)
    return ro.Method(learner=partial(ro.MAML, lr=0.1, adapted=["head"]), training=training)


@click.command(cls=ro.Command, help=__doc__)
@click.option(
    "--archive",
    type=click.Path(exists=True, dir_okay=False),
    default=ARCHIVE,
    help="A zip of images_background/ and images_evaluation/.",
)
@click.option("--characters", default=60, show_default=True, help="Training classes, up to 3456.")
@click.option("--steps", default=800, show_default=True, help="Meta-updates.")
@click.option("--episodes", default=500, show_default=True, help="Test tasks.")
@click.option("--plot", type=click.Path(dir_okay=False), help="Save the curves to this image.")
def main(archive, characters, steps, episodes, plot):
    (data, sampler), methods = load(archive, characters), method(steps).ablations()
    measures = {"l2 attack=0.05": ro.AttackedAccuracy(radius=0.05)}
    del methods["untrained"]
    report = ro.compare(data, Conv4(), sampler, methods, episodes=episodes, measures=measures)
    print(report)
    if plot:
        ro.plot(report, plot)


if __name__ == "__main__":
    main()
