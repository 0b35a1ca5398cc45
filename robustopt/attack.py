"""Applies an adversary to the part of a model's inputs, or the layer, that the user names."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robustopt.adversaries import Adversary
from robustopt.learners.base import Learner
from robustopt.objectives import Objective
from robustopt.tasks import Inputs


@dataclass(frozen=True)
class Site:
    """Where an adversary acts.

    Attributes:
        input: The position or key of the attacked input, where there are several.
        layer: The name of a layer whose output is attacked instead.
    """

    input: int | str | None = None
    layer: str | None = None

    def attacked(
        self, adversary: Adversary, learner: Learner, x: Inputs, objective: Objective
    ) -> AbstractContextManager[Inputs]:
        """Attack the learner. Inside the block, running it on the value gives the attacked pass.

        The shift is a constant to the meta-gradient.
        """
        if self.layer is not None:
            return self._attack_layer(adversary, learner, x, objective)
        clean = self._read(x)
        if clean is x and learner.task_axes:
            shift = _shift(
                adversary, learner, clean, lambda v: learner.input_gradient(v, objective)
            )
        else:
            gradient = _gradient(learner, objective, lambda v: learner(self._write(x, v)))
            shift = _shift(adversary, learner, clean, gradient)
        return nullcontext(self._write(x, clean + shift))

    @contextmanager
    def _attack_layer(
        self, adversary: Adversary, learner: Learner, x: Inputs, objective: Objective
    ) -> Iterator[Inputs]:
        module = getattr(learner, "module", None)
        if module is None:
            raise TypeError("attack_layer needs a learner that is, or holds, an nn.Module.")
        layer = module.get_submodule(self.layer)
        seen: list[Any] = []
        with torch.no_grad(), _outputs_through(layer, seen.append):
            learner(x)
        if len(seen) != 1 or not isinstance(seen[0], Tensor):
            raise ValueError(
                f"attack_layer={self.layer!r} must run once in a pass and return one tensor; "
                f"it returned {[type(output).__name__ for output in seen]}."
            )

        def run(value: Tensor) -> Tensor:
            with _outputs_through(layer, lambda _: value.clone()):
                return learner(x)

        shift = _shift(adversary, learner, seen[0], _gradient(learner, objective, run))
        with _outputs_through(layer, lambda output: output + shift):
            yield x

    def _read(self, x: Inputs) -> Tensor:
        if self.input is None and not isinstance(x, Tensor):
            raise TypeError(
                f"The model takes a {type(x).__name__} of inputs. Say which one to attack, with "
                "attack_input=<position or key>."
            )
        value = x if isinstance(x, Tensor) else x[self.input]
        if not value.is_floating_point():
            raise TypeError(
                f"Inputs of type {value.dtype} have no gradient. Attack their embedding instead, "
                "with attack_layer=<name of the layer>."
            )
        return value

    def _write(self, x: Inputs, value: Tensor) -> Inputs:
        if isinstance(x, Tensor):
            return value
        changed: Any = list(x) if isinstance(x, tuple) else copy.copy(x)
        changed[self.input] = value
        return tuple(changed) if isinstance(x, tuple) else changed


def _shift(
    adversary: Adversary, learner: Learner, x: Tensor, gradient: Callable[[Tensor], Tensor]
) -> Tensor:
    """Run the adversary on samples flattened to one axis of features."""
    with torch.no_grad():
        if x.ndim == learner.task_axes + 2:
            return adversary(gradient, x.detach())
        flat = x.detach().reshape(*x.shape[: learner.task_axes + 1], -1)
        return adversary(lambda v: gradient(v.view_as(x)).reshape_as(v), flat).reshape_as(x)


def _gradient(
    learner: Learner, objective: Objective, run: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    def gradient(value: Tensor) -> Tensor:
        with torch.enable_grad():
            value = value.detach().requires_grad_()
            (slope,) = torch.autograd.grad(objective.total(run(value)), value, allow_unused=True)
        if slope is None:
            layers = getattr(learner, "module", None) or nn.Identity()
            cached = [
                f" {type(layer).__name__} {name!r} has cached=True; turn that off."
                for name, layer in layers.named_modules()
                if getattr(layer, "cached", False)
            ]
            raise RuntimeError("The model ignores the attacked input." + "".join(cached))
        return slope

    return gradient


def _outputs_through(layer: nn.Module, change: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    return layer.register_forward_hook(lambda _layer, _inputs, output: change(output))
