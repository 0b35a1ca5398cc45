"""Batch and layer normalisation for a batch of tasks, in few passes over memory.

With ``z = (x - mean) r`` and ``r = 1 / sqrt(variance + eps)``, a gradient ``g`` at ``gain z +
bias`` becomes ``gain r P(g)`` at ``x``, where ``P(g) = g - mean(g) - z mean(g z)``. That and its
own derivative are sums of a few large tensors, with one factor for each channel or row.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt._torch.dispatch import aten
from robustopt.batching.nodes import ROW, Builder, Node, Statistic, Step, on_all_samples
from robustopt.batching.rules import rewrite, rule


@rule("batch_norm", always=True)
def batch_norm(b: Builder, step: Step) -> int:
    x, gain, bias, mean, variance, training, momentum, eps, _ = step.args
    x, shape = b.broadcast(x), b.shapes[x]
    given = [b.nothing if v is None else v for v in (gain, bias, mean, variance)]
    if not training and b.batched.isdisjoint(given):
        run = on_all_samples(lambda x, g, b, m, v: F.batch_norm(x, m, v, g, b, eps=eps))
        return b.apply(run, [x, *given], shape, rowwise=True)
    count = math.prod(shape) // shape[1]
    rows = x
    if len(shape) > 2:
        size = count, shape[1]
        rows = b.apply(lambda x: x.movedim(2, -1).flatten(1, -2), [x], size, kind="view")
    if training:
        y, *moments = _normalised(b, rows, given[0], given[1], by_channel, eps)
        corrections = 1.0, count / max(count - 1, 1)
        for buffer, value, correction in zip((mean, variance), moments, corrections, strict=True):
            if buffer is not None:
                b.statistics.append(Statistic(buffer, value, momentum, correction))
        return b.channels_first(y, shape)

    def by_buffers(x: Tensor, gain: Any, bias: Any, mean: Tensor, variance: Tensor) -> Tensor:
        return affine((x - as_row(mean)) * (as_row(variance) + eps).rsqrt(), gain, bias).to(x.dtype)

    y = b.apply(by_buffers, [rows, *given], b.shapes[rows], forms=[None, ROW, ROW], rowwise=True)
    return b.channels_first(y, shape)


@rule("layer_norm")
def layer_norm(b: Builder, step: Step) -> int:
    x, shape, gain, bias, eps, _ = step.args
    width = math.prod(shape)
    gain, bias = (b.nothing if v is None else b.reshaped(v, [width]) for v in (gain, bias))
    rows = b.broadcast(b.reshaped(x, [math.prod(b.shapes[x]) // width, width]))
    return b.reshaped(_normalised(b, rows, gain, bias, by_row, eps)[0], b.shapes[x])


def _normalised(b: Builder, rows: int, gain: int, bias: int, how: Any, eps: float) -> Sequence[int]:
    """Return the normalised rows, and then the statistics of the channels."""
    dtype = b.dtypes[rows]
    wide = torch.promote_types(dtype, torch.float32)

    def run(x: Tensor, gain: Any, bias: Any) -> Any:
        y, *moments = how(x.to(wide), gain, bias, eps)
        return (y.to(dtype), *moments) if moments else y.to(dtype)

    moments = [b.value((), wide) for _ in range(2 if how is by_channel else 0)]
    outputs = b.value(b.shapes[rows], dtype), *moments
    b.add(
        Node(
            run, (rows, gain, bias), outputs, forms=[None, ROW, ROW], rowwise=how is by_row, calls=4
        )
    )
    return outputs


@rewrite(aten.group_norm.default)
def group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    y = F.layer_norm(grouped, grouped.shape[-1:], eps=eps).reshape(x.shape)
    channels = -1, *[1] * (x.ndim - 2)
    y = y if weight is None else y * weight.reshape(channels)
    return y if bias is None else y + bias.reshape(channels)


@rewrite(aten.rms_norm.default)
def rms_norm(x: Tensor, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    if x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    squares = x.square().mean(list(range(-len(shape), 0)), True)
    y = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return y if weight is None else y * weight


def by_channel(x: Tensor, gain: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise ``[tasks, rows, channels]`` over the rows. Return the mean and variance too."""
    ones, zeros = (x.new_full((), value) for value in (1, 0))
    gain, bias = (ones if gain is None else as_row(gain), zeros if bias is None else as_row(bias))
    return _ByChannel.apply(x, gain.to(x.dtype), bias.to(x.dtype), eps)


def by_row(x: Tensor, gain: Any, bias: Any, eps: float) -> tuple[Tensor]:
    """Normalise each row of ``[tasks, rows, width]``."""
    return (affine(_ByRow.apply(x.contiguous(), eps), gain, bias),)


def affine(z: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    """Scale and shift the last axis of ``[tasks, rows, width]``."""
    if gain is None:
        return z if bias is None else z + as_row(bias)
    return z * as_row(gain) if bias is None else torch.addcmul(as_row(bias), z, as_row(gain))


def as_row(vector: Tensor) -> Tensor:
    """Let a vector, shared or one for each task, broadcast over ``[tasks, rows, width]``."""
    return vector[:, None] if vector.ndim == 2 else vector


def track(running: Tensor, seen: Tensor, momenta: Sequence[float]) -> None:
    """Update a running mean as if it had been given the rows of ``seen`` one by one."""
    weights, kept = [], 1.0
    for momentum in reversed(momenta):
        weights.append(momentum * kept)
        kept *= 1 - momentum
    news = running.new_tensor(weights[::-1]) @ seen.to(running.dtype)
    # Like torch's own kernel, this leaves the buffer's version alone.
    running.data.mul_(kept).add_(news)


class _ByChannel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Any:
        mean = x.mean(1, True)
        y = (x - mean).square_()
        variance = y.mean(1, True)
        r = (variance + eps).rsqrt_()
        ctx.eps = eps
        ctx.save_for_backward(x, gain, mean, r)
        ctx.mark_non_differentiable(mean, variance)
        torch.sub(x, mean, out=y)
        return torch.addcmul(bias, y, gain * r, out=y), mean, variance

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *_Backward.apply(grads[0], *ctx.saved_tensors, ctx.eps, 1), None


class _ByRow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        z, mean, r = torch.native_layer_norm(x, x.shape[-1:], None, None, eps)
        ctx.eps = eps
        ctx.save_for_backward(x, x.new_ones(()), mean, r)
        return z

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _Backward.apply(grads[0], *ctx.saved_tensors, ctx.eps, 2)[0], None


class _Backward(torch.autograd.Function):
    """Gives the gradients at ``x`` and, for channels, at the gain and the bias."""

    @staticmethod
    def forward(
        ctx: Any, g: Tensor, x: Tensor, gain: Tensor, mean: Tensor, r: Tensor, eps: float, dim: int
    ) -> Any:
        ctx.eps, ctx.dim = eps, dim
        ctx.save_for_backward(g, x, gain, mean, r)
        ctx.set_materialize_grads(False)
        if dim == 2:
            wanted = True, False, False
            return aten.native_layer_norm_backward(g, x, x.shape[-1:], mean, r, None, None, wanted)
        grad = (x - mean).mul_(g)
        at_gain, at_bias, scale = grad.sum(1, True) * r, g.sum(1, True), gain * r
        torch.sub(x, mean, out=grad)
        share = scale / -x.shape[1]
        torch.addcmul(share * at_bias, grad, share * r * at_gain, out=grad)
        return grad.addcmul_(g, scale), at_gain, at_bias

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (g, x, gain, mean, r), (u, to_gain, to_bias), dim = ctx.saved_tensors, grads, ctx.dim
        if torch.is_grad_enabled():  # A third derivative needs these as functions of x.
            mean, r = x.mean(dim, True), (x.var(dim, False, True) + ctx.eps).rsqrt()
        u = torch.zeros_like(g) if u is None else u
        c, scale, k = x - mean, gain * r, gain * r * r
        mean_g, mean_u = g.mean(dim, True), u.mean(dim, True)
        gz, uz = (g * c).mean(dim, True) * r, (u * c).mean(dim, True) * r
        overlap = (u * g).mean(dim, True) - mean_u * mean_g - gz * uz
        across = -k * uz if to_gain is None else to_gain * r - k * uz
        along, constant = k * gz, -scale * mean_u if to_bias is None else to_bias - scale * mean_u
        at_g = torch.addcmul(constant, c, across).addcmul_(u, scale)
        of_c = r * (along * uz - k * overlap - across * gz)
        at_x = torch.addcmul(along * mean_u - across * mean_g, c, of_c)
        at_x = at_x.addcmul_(g, across).addcmul_(u, along, value=-1)
        return at_g, at_x, x.shape[1] * r * overlap if dim == 1 else None, None, None, None, None
