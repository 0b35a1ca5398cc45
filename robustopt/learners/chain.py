"""Reads a model as linear layers and activations, followed by whatever else it holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

aten = torch.ops.aten


class Linear(NamedTuple):
    """The names of a linear layer's parameters."""

    weight: str
    bias: str | None


class Activation(NamedTuple):
    """An elementwise function, and ``pull(slope, input, output)``, which backpropagates it."""

    forward: Callable[[Tensor], Tensor]
    pull: Callable[[Tensor, Tensor, Tensor], Tensor]


def _relu(_: nn.ReLU) -> Activation:
    # The gate is a constant: tracking it would send zeros through the second-order pass.
    return Activation(
        torch.relu, lambda slope, _, y: aten.threshold_backward.default(slope, y.detach(), 0)
    )


def _leaky_relu(layer: nn.LeakyReLU) -> Activation:
    leak = layer.negative_slope
    return Activation(
        lambda x: F.leaky_relu(x, leak),
        lambda slope, x, _: aten.leaky_relu_backward.default(slope, x.detach(), leak, False),
    )


def _gelu(layer: nn.GELU) -> Activation:
    form = layer.approximate
    return Activation(
        lambda x: F.gelu(x, approximate=form),
        lambda slope, x, _: aten.gelu_backward.default(slope, x, approximate=form),
    )


_ACTIVATIONS: dict[type[nn.Module], Callable[[Any], Activation]] = {
    nn.ReLU: _relu,
    nn.LeakyReLU: _leaky_relu,
    nn.GELU: _gelu,
    nn.Tanh: lambda _: Activation(torch.tanh, lambda g, _, y: aten.tanh_backward.default(g, y)),
    nn.Sigmoid: lambda _: Activation(
        torch.sigmoid, lambda g, _, y: aten.sigmoid_backward.default(g, y)
    ),
}


@dataclass(frozen=True)
class Chain:
    """A model in two parts.

    Attributes:
        layers: The leading layers that act on each sample alone and have a known derivative.
        rest: The remaining layers in order, by their names in the model.
    """

    layers: list[Linear | Activation]
    rest: list[str]

    @classmethod
    def opaque(cls) -> "Chain":
        """Treat the whole model as unknown."""
        return cls([], [""])

    @classmethod
    def of(cls, module: nn.Module) -> "Chain":
        weights = [id(weight) for _, weight in module.named_parameters(remove_duplicate=False)]
        if len(set(weights)) < len(weights):
            return cls.opaque()
        layers: list[Linear | Activation] = []
        rest: list[str] = []
        for name, layer in _unroll(module, ""):
            prefix = f"{name}." if name else ""
            if rest or _is_altered(layer):
                rest.append(name)
            elif type(layer) is nn.Linear:
                bias = None if layer.bias is None else f"{prefix}bias"
                layers.append(Linear(f"{prefix}weight", bias))
            elif type(layer) in _ACTIVATIONS:
                layers.append(_ACTIVATIONS[type(layer)](layer))
            elif not _is_idle(layer):
                rest.append(name)
        return cls(layers, rest)


def _unroll(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if type(module) is not nn.Sequential or _is_altered(module):
        yield name, module
        return
    for key, child in module._modules.items():
        assert child is not None
        yield from _unroll(child, f"{name}.{key}" if name else key)


def _is_altered(layer: nn.Module) -> bool:
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in vars(layer)
    )


def _is_idle(layer: nn.Module) -> bool:
    if type(layer) is nn.Dropout:
        return not (layer.training and layer.p)
    return type(layer) is nn.Identity
