"""Draw accuracy against the size of the attack, on Omniglot with 60 training classes."""

import click
import numpy as np
import torch

import robustopt as ro
import wrappers

ROWS = {
    "plain": "plain MAML",
    "sharpness": "sharpness",
    "adversarial": "adversarial",
    "robust": "both",
}


@click.command(help=__doc__)
@click.argument("picture", type=click.Path(dir_okay=False))
@click.option("--seeds", default=3, show_default=True)
def main(picture, seeds):
    torch.set_num_threads(1)
    parts, method, *_ = wrappers.SETTINGS["omniglot-60"]()
    methods = {title: method.ablations()[name] for name, title in ROWS.items()}
    sizes = 0.025, 0.05, 0.075, 0.1
    measures = {
        f"attack, as a share of the image's norm={r}": ro.AttackedAccuracy(radius=r) for r in sizes
    }
    runs = [
        ro.compare(*parts, methods, seed=seed, episodes=100, measures=measures).scores
        for seed in range(seeds)
    ]
    scores = {
        row: {key: np.concatenate([run[row][key] for run in runs]) for key in runs[0][row]}
        for row in methods
    }
    click.echo(report := ro.Report(scores))
    ro.plot(report, picture)


if __name__ == "__main__":
    main()
