"""A convolution with a weight for each task, on torch's own kernels.

``<y, conv(x, w)>`` is linear in each of ``x``, ``w`` and ``y``, so its three partial derivatives
are each other's derivatives, to any order. That is much faster than torch's second derivative.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.operators import aten

_X, _W, _Y = range(3)


@dataclass(frozen=True)
class Convolution:
    """Convolves ``[tasks, samples, channels, *size]`` with ``[tasks, *weight]``.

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
    def backward(ctx: Any, *slope: Tensor) -> Any:
        three = [slope[0] if tensor is None else tensor for tensor in ctx.saved_tensors]
        return None, *(
            _Partial.apply(ctx.convolution, *three[:n], None, *three[n + 1 :]) if needed else None
            for n, needed in enumerate(ctx.needs_input_grad[1:])
        )


def channels_last(x: Tensor) -> Tensor:
    return x.to(memory_format=torch.channels_last) if x.ndim == 4 else x


def _blank(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    form = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=form)
