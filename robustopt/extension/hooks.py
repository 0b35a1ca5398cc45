"""The hooks that a plugin may implement. They run while objects are built, never in a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import click
    from torch import Tensor

    import robustopt as ro

hookspec = pluggy.HookspecMarker("robustopt")
hookimpl = pluggy.HookimplMarker("robustopt")
"""Marks a function as a plugin's implementation of the hook of the same name."""

# mypy: disable-error-code="empty-body"


@hookspec
def robustopt_datasets() -> dict[str, Callable[..., Any]]:
    """Name functions that load data. Their keywords are the settings in YAML."""


@hookspec
def robustopt_backbones() -> dict[str, Callable[..., ro.Backbone]]:
    """Name factories of backbones."""


@hookspec
def robustopt_samplers() -> dict[str, Callable[..., ro.Sampler]]:
    """Name factories of task samplers."""


@hookspec
def robustopt_adversaries() -> dict[str, Callable[..., ro.Adversary]]:
    """Name factories of adversaries."""


@hookspec
def robustopt_learners() -> dict[str, Callable[..., Any]]:
    """Name factories of meta-learners. Each takes the model first, then its settings."""


@hookspec
def robustopt_commands() -> dict[str, click.Command]:
    """Name subcommands of ``robustopt``. Import torch inside them, to keep ``--help`` quick."""


@hookspec(firstresult=True)
def robustopt_descent(learner: Any) -> Callable[[], ro.Descent] | None:
    """Let the core batch a learner: return a function that describes its inner update."""


@hookspec(firstresult=True)
def robustopt_update(learner: Any) -> Callable[[Any, Tensor, ro.Order], None] | None:
    """Return ``update(clone, loss, order)``, where ``clone.adapt(loss)`` is not enough."""


@hookspec(firstresult=True)
def robustopt_objective(
    learner: Any,
) -> Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor] | None:
    """Return ``objective(prior, adapted)`` to replace the query loss; it sums over any tasks."""


@hookspec
def robustopt_migrate(checkpoint: dict[str, Any], data: Any, backbone: ro.Backbone) -> None:
    """Update a stored run in place, if it was made with an earlier form of this data or backbone.

    It holds ``format``, ``state`` and ``settings``. Delete a setting that can no longer agree.
    """
