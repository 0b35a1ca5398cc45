"""Robust Meta-SGC on Cora: 2-way tasks, with each of the 21 class pairs held out in turn."""

from functools import partial

import click

import robustopt as ro
from robustopt_graph import SGC, Episodes, load_dataset


@click.command(cls=ro.Command, help=__doc__)
@click.option("--shots", default=1, show_default=True, help="Labelled nodes for each class.")
@click.option("--steps", default=200, show_default=True, help="Meta-updates.")
@click.option("--seed", default=0, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")
def main(shots: int, steps: int, seed: int, as_json: bool) -> None:
    robust = ro.Method(
        learner=partial(ro.MAML, lr=0.5),
        adaptation={"steps": 5, "adversary": ro.Wasserstein(penalty=0.1, step_size=1, limit=0.5)},
        sharpness={"radius": 0.05, "probability": 0.01},
        # Three training classes are soon overfitted, hence the low rate.
        training=ro.Training(steps=steps, tasks=5, lr=1e-4),
    )
    report = ro.compare(
        load_dataset("cora"),
        SGC(hops=2, hidden=16),
        Episodes(ways=2, shots=shots, queries=12),
        robust.ablations(plain="meta-sgc"),
        seed=seed,
    )
    print(report.to_json() if as_json else report)


if __name__ == "__main__":
    main()
