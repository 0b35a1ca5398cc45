"""Robust Meta-SGC on Cora: trained without labels, and tested on all 21 pairs of classes."""

from functools import partial

import click

import robustopt as ro
from robustopt_graph import SGC, WalkEpisodes, load_dataset


@click.command(cls=ro.Command, help=__doc__)
@click.option("--shots", default=1, show_default=True, help="Labelled nodes for each class.")
@click.option("--steps", default=400, show_default=True, help="Meta-updates.")
@click.option("--seed", default=0, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")
def main(shots: int, steps: int, seed: int, as_json: bool) -> None:
    robust = ro.Method(
        learner=partial(ro.MAML, lr=0.5),
        adaptation={"steps": 5},
        training=ro.Training(steps=steps, tasks=32),
    )
    # The model is linear, so the attack finds its worst case at once.
    attacks = {
        f"l2 attack={radius}": ro.AttackedAccuracy(radius=radius, steps=1, restarts=0)
        for radius in (0.05, 0.1)
    }
    report = ro.compare(
        load_dataset("cora"),
        SGC(hops=2, hidden=16),
        WalkEpisodes(ways=2, shots=shots, queries=12),
        robust.ablations(plain="meta-sgc"),
        episodes=100,
        measures=attacks,
        seed=seed,
    )
    print(report.to_json() if as_json else report)


if __name__ == "__main__":
    main()
