"""Choose the wrappers' defaults on data that wrappers.py does not test on.

That is three other graphs, and the validation classes of CLINC150 and Omniglot. The adversary's
default is the largest radius that costs at most one clean point on Computers.
"""

from dataclasses import dataclass, replace

import click
import numpy as np
import torch

import robustopt as ro
import wrappers
from timing import table


@dataclass
class OnValidation:
    sampler: object

    def splits(self, data, rng):
        return [replace(split, test=split.validation) for split in self.sampler.splits(data, rng)]


def setting(name):
    if name not in wrappers.SETTINGS:
        return wrappers.citations(name)
    (data, backbone, sampler), *rest = wrappers.SETTINGS[name]()
    return (data, backbone, OnValidation(sampler)), *rest


def candidates(method):
    methods = method.ablations()
    found = {"plain": methods["plain"], "the optimizer alone": methods["sharpness"]}
    for radius in 0.04, 0.1:
        adaptation = method.adaptation | {"adversary": ro.GradientStep(radius=radius)}
        found[f"both, radius={radius}"] = method.replace(adaptation=adaptation)
    return found


def gains(name, seeds):
    """Return each candidate's gain over plain MAML, clean and under the largest attack."""
    parts, method, measures, episodes = setting(name)
    methods, last = candidates(method), list(measures)[-1]
    options = {"episodes": 2 * episodes, "measures": {last: measures[last]}, "progress": False}
    # These seeds are not those of the tests.
    runs = [ro.compare(*parts, methods, seed=10 + seed, **options).scores for seed in range(seeds)]
    means = {
        each: np.mean([[scores.mean() for scores in run[each].values()] for run in runs], 0)
        for each in methods
    }
    return {each: means[each] - means["plain"] for each in list(methods)[1:]}


@click.command(help=__doc__)
@click.option("--seeds", default=1, show_default=True)
def main(seeds):
    torch.set_num_threads(1)
    names = "computers", "facebook", "blogcatalog", "clinc", "omniglot-60"
    columns = [gains(name, seeds) for name in names]

    def row(each):
        cells = [column[each] for column in columns]
        return [each, *("{:+.1f} / {:+.1f}".format(*cell) for cell in (*cells, np.mean(cells, 0)))]

    table(["Gain, clean / attacked", *names, "Mean"], map(row, columns[0]))


if __name__ == "__main__":
    main()
