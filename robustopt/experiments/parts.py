"""What backbones and samplers provide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor, nn

from robustopt.objectives import Loss
from robustopt.tasks import Tasks

Source = Callable[..., Tasks]
"""``source(count, rng)`` draws tasks. It takes all its randomness from ``rng``."""


@dataclass(frozen=True, kw_only=True)
class Split:
    """One way to divide the data. Nothing that ``test`` draws on may reach the other two.

    Attributes:
        train: Tasks for meta-training.
        validation: Tasks that steer the optimizer and choose the weights to keep.
        test: Tasks for the result.
        outputs: Width of the model's output, such as the number of ways.
        loss: The loss of a task.
        shared: If all splits say so, one model is trained, on the first, and tested on each.
            That suits training tasks that read no label.
    """

    train: Source
    validation: Source | None = None
    test: Source
    outputs: int
    loss: Loss = F.cross_entropy
    shared: bool = False


class Sampler(Protocol):
    """Divides data into splits. The inputs of its tasks are indices of items, such as nodes."""

    def splits(self, data: Any, rng: Generator) -> Sequence[Split]: ...


class Backbone(Protocol):
    """Turns data into model inputs, and builds the model."""

    def prepare(self, data: Any) -> Any:
        """Return a tensor with a row for each item, or any object that the indices can index.

        Return None where the sampler's tasks already hold the model's inputs.
        """

    def build(self, inputs: Any, outputs: int) -> nn.Module:
        """Return a fresh model for what `prepare` returned."""


def suited(source: Source, inputs: Any) -> Source:
    """Return the source of indices behind one that holds inputs, if a backbone has its own."""
    return source if inputs is None else getattr(source, "indices", source)


def look_up(inputs: Any, tasks: Tasks, buffers: dict[Any, Tensor] | None = None) -> Tasks:
    """Replace the indices in a sampler's tasks by a backbone's prepared inputs.

    Args:
        inputs: What the backbone prepared.
        tasks: The sampler's tasks.
        buffers: Keeps results, which later ones overwrite. Fresh memory costs more than filling it.
    """
    if inputs is None:
        return tasks
    if buffers is None or not isinstance(inputs, Tensor) or inputs.requires_grad:
        return tasks.map_inputs(lambda index: inputs[index])

    def rows(name: str) -> Tensor:
        index = getattr(tasks, name)
        if name not in buffers or len(buffers[name]) < index.numel():
            buffers[name] = inputs.new_empty(index.numel(), *inputs.shape[1:])
        found = buffers[name][: index.numel()]
        return torch.index_select(inputs, 0, index.flatten(), out=found).unflatten(0, index.shape)

    return replace(tasks, support_x=rows("support_x"), query_x=rows("query_x"))
