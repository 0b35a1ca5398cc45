"""Steers torch away from the kernels whose second derivative is missing or wrong."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode


def twice_differentiable(module: nn.Module | None) -> Callable[..., AbstractContextManager[None]]:
    """Return a context, to be entered for each adaptation, with what this model needs.

    With ``twice=False`` it serves a single derivative, which cuDNN lacks for an RNN in eval mode.
    """
    layers = [] if module is None else list(module.modules())
    parts = layers + [hook for layer in layers for hook in layer._forward_pre_hooks.values()]
    recurrent = any(isinstance(part, nn.RNNBase) for part in parts)
    normalised = any(isinstance(part, WeightNorm | _WeightNorm) for part in parts)

    @contextmanager
    def context(twice: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            if twice:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if recurrent:
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            if twice and normalised:
                stack.enter_context(_ExactWeightNorm())
            yield

    return context


class _ExactWeightNorm(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (weight_norm if func is torch._weight_norm else func)(*args, **(kwargs or {}))


def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel treats the norm as a constant in its second derivative."""
    others = [axis for axis in range(direction.ndim) if dim == -1 or axis != dim % direction.ndim]
    norm = torch.linalg.vector_norm(direction, 2, others, dim != -1) if others else direction.abs()
    return direction * (length / norm)
