"""Steers torch away from the kernels whose second derivative is missing or wrong."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from robustopt.learners.chain import Chain


def twice_differentiable(module: nn.Module | None) -> Callable[[], AbstractContextManager[None]]:
    """Return a context, to be entered for each adaptation, with what this model needs."""
    if module is not None and not Chain.of(module).rest:
        return nullcontext
    layers = [] if module is None else list(module.modules())
    parts = layers + [hook for layer in layers for hook in layer._forward_pre_hooks.values()]
    recurrent = any(isinstance(part, nn.RNNBase) for part in parts)
    normalised = any(isinstance(part, WeightNorm | _WeightNorm) for part in parts)

    @contextmanager
    def context() -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if recurrent:
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            if normalised:
                stack.enter_context(_ExactWeightNorm())
            yield

    return context


class _ExactWeightNorm(TorchFunctionMode):
    """The fused kernel treats the norm as a constant in its second derivative."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_weight_norm if func is torch._weight_norm else func)(*args, **(kwargs or {}))


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))
