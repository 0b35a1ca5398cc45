"""The paper's four settings, and how a result is written in a table."""

from pathlib import Path

import robustopt as ro

CELLS = [(dataset, shots) for dataset in ("cora", "citeseer") for shots in (1, 3)]
TITLES = [f"{dataset}, {shots}-shot" for dataset, shots in CELLS]


def configured(name, dataset, shots, **backbone):
    """Return one of the files in examples/paper, set to a cell."""
    config = ro.Config.load(Path(__file__).parent.parent / f"examples/paper/{name}.yaml")
    sampler, backbone = config.sampler | {"shots": shots}, config.backbone | backbone
    return config.replace(dataset=dataset, sampler=sampler, backbone=backbone)


def shown(scores, form=".1f"):
    """Write ``[splits, episodes]`` scores as their mean and its 95% interval."""
    mean, half = ro.interval(scores)
    return f"{mean:{form}} ± {half:{form.lstrip('+')}}"
