"""A convolution as a linear layer on patches, with the channels last in memory."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Windows:
    """Where a convolution's kernel lies on its input. Each field has one entry an axis."""

    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def __call__(self, x: Tensor) -> Tensor:
        """Turn ``[tasks, samples, channels, *size]`` into ``[tasks, patches, width]``."""
        patches = _Patches.apply(x.movedim(2, -1).flatten(0, 1), self)
        return patches.view(len(x), -1, patches.shape[1 + len(self.size) :].numel())

    def gather(self, x: Tensor) -> Tensor:
        """Turn ``[samples, *size, channels]`` into ``[samples, *places, *kernel, channels]``."""
        if any(self.padding):
            x = F.pad(x, [0, 0, *(pad for pad in reversed(self.padding) for _ in range(2))])
        return self._view(x).contiguous()

    def scatter(self, patches: Tensor) -> Tensor:
        """Add each patch back where it came from: the transpose of `gather`."""
        padded = [size + 2 * pad for size, pad in zip(self.size, self.padding, strict=True)]
        x = patches.new_zeros(len(patches), *padded, patches.shape[-1])
        windows = self._view(x)
        for tap in itertools.product(*map(range, self.kernel)):
            index: Any = ..., *tap, slice(None)
            windows[index].add_(patches[index])
        return x[(slice(None), *map(lambda p, n: slice(p, p + n), self.padding, self.size))]

    def _view(self, x: Tensor) -> Tensor:
        axes = zip(self.kernel, self.stride, self.dilation, strict=True)
        for axis, (kernel, stride, dilation) in enumerate(axes, 1):
            x = x.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
        return x.movedim(1 + len(self.size), -1)


class _Patches(torch.autograd.Function):
    """Gathering and scattering are each other's derivative, to any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, windows: Windows, back: bool = False) -> Tensor:
        ctx.windows, ctx.back = windows, back
        return windows.scatter(x) if back else windows.gather(x)

    @staticmethod
    def backward(ctx: Any, *slope: Tensor) -> Any:
        return _Patches.apply(slope[0], ctx.windows, not ctx.back), None, None
