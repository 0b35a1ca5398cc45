"""The stacked learner: every task's weights in one tensor, ``[tasks, ...]``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from robustopt._torch.cloning import Slots, clone_module
from robustopt.algorithms.descent import Descent, Order, Rate
from robustopt.learners.base import DescentLearner
from robustopt.learners.chain import Activation, Chain, Linear
from robustopt.tasks import Inputs, call


class StackedLearner(DescentLearner):
    """Adapts a batch of tasks at once.

    Leading linear layers are batched matrix products and the remaining layers run under
    ``vmap``. Tasks do not interact, so the gradient of their summed loss holds each one's own.

    Args:
        runs: One descent for each independent run; the runs share the tasks equally.
        chain: The layers of their model.
        tasks: The number of tasks.
        order: How much of the adaptation the meta-gradient sees.
        first: Takes the place of the first layer's weight, ``[tasks, inputs, outputs]``.

    Attributes:
        tensors: The weights by name. Those of the leading layers are stored ready to multiply:
            a weight as ``[tasks, inputs, outputs]`` and a bias as ``[tasks, 1, outputs]``.
        offset: Added to the first layer's outputs.
    """

    task_axes = 1

    def __init__(
        self,
        runs: Sequence[Descent],
        chain: Chain,
        tasks: int,
        order: Order,
        first: Tensor | None = None,
    ) -> None:
        self.order = order
        self.chain = chain
        self.offset: Tensor | None = None
        self._tasks = tasks
        self._start = runs[0].start
        self._leading = {n for layer in chain.layers if isinstance(layer, Linear) for n in layer}
        parameters = [dict(run.module.named_parameters()) for run in runs]
        self._adapted = [name for name in parameters[0] if name in runs[0].rates]
        self.originals = {name: parameters[0][name] for name in self._adapted}

        self.tensors: dict[str, Tensor] = {}
        if first is not None:
            assert isinstance(chain.layers[0], Linear)
            self.tensors[chain.layers[0].weight] = first
        for name in parameters[0]:
            shared = len(runs) == 1 and name not in self.originals and name not in self._leading
            if name not in self.tensors and not shared:
                self.tensors[name] = self._spread(name, [run[name] for run in parameters])
        self.rates = [self._rate(name, [run.rates[name] for run in runs]) for name in self._adapted]
        if order is Order.NONE:
            self.tensors = {
                name: tensor.detach().requires_grad_(name in self.originals)
                for name, tensor in self.tensors.items()
            }
        self.prior = self.weights

        if chain.rest:
            self._twin = clone_module(runs[0].module)
            self._slots = Slots(self._twin, self.tensors.keys() - self._leading)
            for layer in self._twin.modules():
                layer._buffers = {
                    name: buffer.clone() if layer.training and buffer is not None else buffer
                    for name, buffer in layer._buffers.items()
                }

    @property
    def weights(self) -> list[Tensor]:
        return [self.tensors[name] for name in self._adapted]

    @weights.setter
    def weights(self, weights: list[Tensor]) -> None:
        self.tensors.update(zip(self._adapted, weights, strict=True))

    @property
    def copies(self) -> list[Tensor]:
        """The weights of which every task gets a copy at each step."""
        return self.weights

    def __call__(self, x: Inputs) -> Tensor:
        x = self.trace(x)[-1]
        return self._each(self._run_rest, x) if self.chain.rest else x

    def start(self, x: Inputs, y: Tensor) -> None:
        if self._start is not None:
            self._begin_at(self._adapted, self._each(partial(self._start, self._twin), x, y))

    def trace(self, x: Tensor) -> list[Tensor]:
        """Return the input of every leading layer, and the output of the last."""
        values = [x]
        for layer in self.chain.layers:
            x = layer.forward(x) if isinstance(layer, Activation) else self._forward(layer, x)
            if self.offset is not None and len(values) == 1:
                x = x + self.offset
            values.append(x)
        return values

    def _forward(self, layer: Linear, x: Tensor) -> Tensor:
        if layer.bias is None:
            return torch.bmm(x, self.tensors[layer.weight])
        return torch.baddbmm(self.tensors[layer.bias], x, self.tensors[layer.weight])

    def _run_rest(self, x: Inputs) -> Tensor:
        for name in self.chain.rest:
            layer = self._twin.get_submodule(name)
            x = call(layer, x) if name == self.chain.rest[0] else layer(x)
        return x

    def _each(self, function: Callable[..., Any], *inputs: Inputs) -> Any:
        """Call a function for every task, with that task's weights in the model."""

        def run(weights: list[Tensor], inputs: Inputs) -> Any:
            self._slots.fill(weights)
            return function(*inputs)

        weights = [self.tensors[name] for name in self._slots.names]
        axes = tree_map(lambda leaf: 0 if isinstance(leaf, Tensor) else None, (weights, inputs))
        before = self._buffer_versions()
        outputs = torch.vmap(run, axes, randomness="different")(weights, inputs)
        if self._buffer_versions() != before:
            raise RuntimeError("the model writes to its buffers")
        return outputs

    def _buffer_versions(self) -> list[tuple[int, int]]:
        return [(id(buffer), buffer._version) for buffer in self._twin.buffers()]

    def _spread(self, name: str, per_run: Sequence[Tensor]) -> Tensor:
        """Give every task its run's tensor, as a view where there is one run."""
        if name in self._leading:
            per_run = [tensor.mT if tensor.ndim == 2 else tensor[None] for tensor in per_run]
        if len(per_run) == 1:
            return per_run[0].expand(self._tasks, *per_run[0].shape)
        return torch.stack(list(per_run)).repeat_interleave(self._tasks // len(per_run), dim=0)

    def _rate(self, name: str, per_run: Sequence[Rate]) -> Rate:
        first = per_run[0]
        if all(not isinstance(rate, Tensor) and rate == first for rate in per_run):
            return first
        like = self.originals[name]
        rates = [torch.as_tensor(rate, dtype=like.dtype, device=like.device) for rate in per_run]
        return self._spread(name, [r.reshape(*[1] * (like.ndim - r.ndim), *r.shape) for r in rates])
