"""Convolutions with a weight for each task: a linear layer on patches, or torch's own kernels."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt._torch.dispatch import aten
from robustopt.batching.factors import Form, Matrix
from robustopt.batching.nodes import Builder, Step, channels_last, on_all_samples
from robustopt.batching.ops.linear import product
from robustopt.batching.rules import by_vmap, rule

_X, _W, _Y = range(3)
_MOST_PATCHES = 200_000
"""Beyond this many numbers for each task, patches leave a CPU's cache and lose to its kernels."""


@rule("convolution")
def convolution(b: Builder, step: Step) -> int | None:
    (x, weight, bias, *how), shape = step.args, b.shapes[step.outputs[0]]
    *moves, transposed, _, groups = how
    (samples, _, *places), (_, _, *kernel) = shape, b.shapes[weight]
    last = b.nothing if bias is None else bias
    if b.batched.isdisjoint([weight, bias]):
        run = on_all_samples(lambda *operands: aten.convolution(*operands, *how))
        return b.apply(run, [x, weight, last], shape, rowwise=True)
    size = samples * math.prod(places), math.prod(b.shapes[weight][1:])
    if b.is_cpu and (transposed or groups != 1 or math.prod(size) > _MOST_PATCHES):
        run = Convolution((b.shapes[x], b.shapes[weight]), tuple(how))
        return b.apply(run, [b.broadcast(x), b.broadcast(weight), last], shape, calls=5)
    if transposed or groups != 1:
        return by_vmap(b, step)
    moves = [tuple(each) * (len(kernel) // len(each)) for each in moves]
    rows = b.apply(Windows(b.shapes[x][2:], tuple(kernel), *moves), [b.broadcast(x)], size, calls=5)
    y = product(b, rows, weight, bias, Form(Matrix, (*range(2, 2 + len(kernel)), 1, 0)))
    return b.channels_first(y, shape)


@dataclass(frozen=True)
class Convolution:
    """Convolves ``[tasks, samples, channels, *size]`` with ``[tasks, *weight]``.

    ``<y, conv(x, w)>`` is linear in each of ``x``, ``w`` and ``y``, so its three partial
    derivatives are each other's derivatives, to any order. That is much faster than torch's second
    derivative.

    Attributes:
        shapes: Those of one task's input and weight.
        how: The arguments of ``aten.convolution`` from the stride on.
    """

    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    how: tuple[Any, ...]

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = _Partial.apply(self, x, weight, None)
        if bias is None:
            return y
        return y + bias.reshape(-1, 1, bias.shape[-1], *[1] * (y.ndim - 3))

    def missing(self, x: Any, weight: Any, y: Any) -> Tensor:
        """Return the derivative with respect to the one that is None, for all tasks."""
        if weight is not None and weight.stride(0) == 0:
            given = x if y is None else y
            x, y = (None if t is None else t.flatten(0, 1) for t in (x, y))
            return self._one(x, weight[0], y).unflatten(0, given.shape[:2])
        tasks = len(x if y is None else y)
        each = [
            self._one(*(t if t is None else t[n] for t in (x, weight, y))) for n in range(tasks)
        ]
        return (each[0] if tasks == 1 else torch.cat(each)).unflatten(0, (tasks, -1))

    def _one(self, x: Any, weight: Any, y: Any) -> Tensor:
        x, weight, y = (None if t is None else channels_last(t) for t in (x, weight, y))
        if y is None:
            return aten.convolution(x, weight, None, *self.how)
        wanted = _X if x is None else _W
        if x is None:
            x = _blank(y, (len(y), *self.shapes[_X][1:]))
        weight = _blank(y, self.shapes[_W]) if weight is None else weight
        mask = wanted == _X, wanted == _W, False
        return aten.convolution_backward(y, x, weight, None, *self.how, mask)[wanted]


class _Partial(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, convolution: Convolution, *three: Tensor | None) -> Tensor:
        ctx.convolution = convolution
        ctx.save_for_backward(*three)
        return convolution.missing(*three)

    @staticmethod
    def backward(ctx: Any, *grad: Tensor) -> Any:
        three = [grad[0] if tensor is None else tensor for tensor in ctx.saved_tensors]
        return None, *(
            _Partial.apply(ctx.convolution, *three[:n], None, *three[n + 1 :]) if needed else None
            for n, needed in enumerate(ctx.needs_input_grad[1:])
        )


def _blank(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    form = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=form)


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
    def backward(ctx: Any, *grad: Tensor) -> Any:
        return _Patches.apply(grad[0], ctx.windows, not ctx.back), None, None
