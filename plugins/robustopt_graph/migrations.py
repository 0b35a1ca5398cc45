"""Brings stored runs up to date with today's backbones and datasets."""

from typing import Any

from robustopt_graph.backbones.hop_mix import OF_ELEVEN, HopMix

_CITESEER = 3327, 3703


def migrate(checkpoint: dict[str, Any], data: Any, backbone: Any) -> None:
    """Where the inputs have changed since format 1, so has their digest, which is dropped."""
    if checkpoint["format"] > 1:
        return
    if isinstance(backbone, HopMix):
        _keep_five_views(checkpoint["state"])
    # Fifteen nodes of CiteSeer that have no features were in class 0, and now have no label.
    is_citeseer = getattr(getattr(data, "x", None), "shape", None) == _CITESEER
    if isinstance(backbone, HopMix) or is_citeseer:
        checkpoint["settings"].pop("data", None)


def _keep_five_views(state: dict[str, Any]) -> None:
    """Cut Adam's moments to the mixer's remaining weights. `Mixer` cuts the weights themselves."""
    names, optimizer = list(state["learner"]), state["optimizer"]
    kept = [old for old, name in enumerate(names) if not name.endswith("body.likeness")]
    for old, moments in optimizer["state"].items():
        if names[old].endswith(("body.gain", "body.tilt")):
            moments |= {key: value[OF_ELEVEN] for key, value in moments.items() if value.ndim}
    places = {old: new for new, old in enumerate(kept)}
    optimizer["state"] = {places[k]: v for k, v in optimizer["state"].items() if k in places}
    for group in optimizer["param_groups"]:
        group["params"] = [places[old] for old in group["params"] if old in places]
