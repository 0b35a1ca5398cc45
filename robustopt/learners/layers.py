"""Nodes for the operators that have weights. Each function takes its operator's arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt._torch.operators import aten
from robustopt.learners.convolution import Convolution, channels_last
from robustopt.learners.nodes import ROW, Node, Statistic, Wiring
from robustopt.learners.norms import affine, as_row, by_channel, by_row
from robustopt.learners.patches import Windows
from robustopt.learners.thin import Form, Matrix, Table


class Product:
    """Multiplies rows by a weight, which is a `Matrix` if it adapts and nothing else reads it.

    Attributes:
        recurs: Whether the rows are the same in every pass over the same inputs.
        flips: Whether a `Matrix` comes transposed, because another layer reads it that way.
    """

    def __init__(self, form: Form) -> None:
        self.form, self.recurs, self.flips = form, False, False

    def __call__(self, x: Tensor, weight: Matrix | Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None and bias.ndim == 2:
            bias = as_row(bias)
        if isinstance(weight, Matrix):
            y = weight.transposed()(x, bias) if self.flips else weight(x, bias, self.recurs)
            # The inner gradient is taken here, also where nothing before needs one.
            return y if y.requires_grad or not torch.is_grad_enabled() else y.requires_grad_()
        if weight.ndim == 2 and self.form == LINEAR and (bias is None or bias.ndim == 1):
            return F.linear(x, weight, bias)
        if weight.ndim == 3 and self.form == LINEAR and x.shape[1] < x.shape[2]:
            # This way round, the weight's gradient comes out in the weight's own layout.
            y = torch.bmm(weight, x.mT).mT.contiguous()
            return y if bias is None else y + bias
        return self._matrix(weight)(x, bias)

    def pull(self, slope: Tensor, _y: Tensor, _x: Tensor, weight: Any, _bias: Any) -> Tensor:
        if not isinstance(weight, Matrix):
            return self._matrix(weight).pull(slope)
        return weight(slope) if self.flips else weight.pull(slope)

    def _matrix(self, weight: Tensor) -> Matrix:
        return self.form.kind(self.form.packed(weight))


_MOST_PATCHES = 200_000
"""Beyond this many numbers for each task, patches leave a CPU's cache and lose to its kernels."""
LINEAR, TRANSPOSED = Form(Matrix, (1, 0)), Form(Matrix, (0, 1))


def _pull_bias(slope: Tensor, _y: Tensor, _x: Tensor, _weight: Any, bias: Tensor) -> Tensor:
    return slope.sum(1, bias.ndim == 3)


def _product(w: Wiring, rows: int, weight: int, bias: int | None, form: Form) -> int:
    product = Product(form)
    return w.apply(
        product,
        [w.spread_out(rows), weight, w.nothing if bias is None else bias],
        [w.shapes[rows][0], w.shapes[weight][form.order[-1]]],
        w.dtypes[weight],
        pulls=[product.pull, None, _pull_bias],
        forms=[None, form, ROW],
        rowwise=True,
    )


def linear(w: Wiring, out: int, x: int, weight: int, bias: int | None) -> int | None:
    if len(w.shapes[weight]) != 2 or (bias is not None and w.shapes[bias] != w.shapes[weight][:1]):
        return None
    adapts = [w.transposed.get(operand, operand) in w.adapted for operand in (x, weight)]
    if adapts == [True, False] and bias is None and len(w.shapes[x]) == 2:
        return w.apply(lambda y: y.mT, [_linear(w, weight, x, None)], w.shapes[out], kind="view")
    return w.reshaped(_linear(w, x, weight, bias), w.shapes[out])


def _linear(w: Wiring, x: int, weight: int, bias: int | None) -> int:
    rows = w.reshaped(x, [math.prod(w.shapes[x][:-1]), w.shapes[x][-1]])
    if weight in w.transposed:
        return _product(w, rows, w.transposed[weight], bias, TRANSPOSED)
    return _product(w, rows, weight, bias, LINEAR)


def embedding(w: Wiring, out: int, table: int, ids: int, *_: Any) -> int:
    rows = w.reshaped(ids, [math.prod(w.shapes[ids])])
    return w.reshaped(_product(w, rows, table, None, Form(Table, (0, 1))), w.shapes[out])


def convolution(
    w: Wiring, out: int, x: int, weight: int, bias: int | None, *how: Any
) -> int | None:
    *moves, transposed, _, groups = how
    (samples, channels, *places), (_, _, *kernel) = w.shapes[out], w.shapes[weight]
    if w.spread.isdisjoint([weight, bias]):
        inputs = [x, weight, w.nothing if bias is None else bias]
        run = _on_all_samples(lambda *operands: aten.convolution(*operands, *how))
        return w.apply(run, inputs, w.shapes[out], rowwise=True)
    large = samples * math.prod(places) * math.prod(w.shapes[weight][1:]) > _MOST_PATCHES
    if w.is_cpu and (transposed or groups != 1 or large):
        inputs = [w.spread_out(x), w.spread_out(weight), w.nothing if bias is None else bias]
        return w.apply(
            Convolution((w.shapes[x], w.shapes[weight]), how), inputs, w.shapes[out], calls=5
        )
    if transposed or groups != 1:
        return None
    moves = [tuple(each) * (len(kernel) // len(each)) for each in moves]
    windows = Windows(w.shapes[x][2:], tuple(kernel), *moves)
    size = samples * math.prod(places), math.prod(w.shapes[weight][1:])
    rows = w.apply(windows, [w.spread_out(x)], size, calls=5)
    y = _product(w, rows, weight, bias, Form(Matrix, (*range(2, 2 + len(kernel)), 1, 0)))
    return _channels_first(w, y, (samples, channels, *places))


def batch_norm(
    w: Wiring,
    out: int,
    x: int,
    gain: int | None,
    bias: int | None,
    mean: int | None,
    variance: int | None,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> int:
    x, shape = w.spread_out(x), w.shapes[x]
    given = [w.nothing if v is None else v for v in (gain, bias, mean, variance)]
    if not training and w.spread.isdisjoint(given):
        run = _on_all_samples(lambda x, g, b, m, v: F.batch_norm(x, m, v, g, b, eps=eps))
        return w.apply(run, [x, *given], shape, rowwise=True)
    count = math.prod(shape) // shape[1]
    rows = x
    if len(shape) > 2:
        size = count, shape[1]
        rows = w.apply(lambda x: x.movedim(2, -1).flatten(1, -2), [x], size, kind="view")
    if training:
        y, *moments = _normalised(w, rows, given[0], given[1], by_channel, eps)
        corrections = 1.0, count / max(count - 1, 1)
        for buffer, value, correction in zip((mean, variance), moments, corrections, strict=True):
            if buffer is not None:
                w.statistics.append(Statistic(buffer, value, momentum, correction))
        return _channels_first(w, y, shape)

    def by_buffers(x: Tensor, gain: Any, bias: Any, mean: Tensor, variance: Tensor) -> Tensor:
        return affine((x - as_row(mean)) * (as_row(variance) + eps).rsqrt(), gain, bias).to(x.dtype)

    y = w.apply(by_buffers, [rows, *given], w.shapes[rows], forms=[None, ROW, ROW], rowwise=True)
    return _channels_first(w, y, shape)


def layer_norm(
    w: Wiring, out: int, x: int, shape: Sequence[int], gain: Any, bias: Any, eps: float, _: bool
) -> int:
    width = math.prod(shape)
    gain, bias = (w.nothing if v is None else w.reshaped(v, [width]) for v in (gain, bias))
    rows = w.spread_out(w.reshaped(x, [math.prod(w.shapes[x]) // width, width]))
    return w.reshaped(_normalised(w, rows, gain, bias, by_row, eps)[0], w.shapes[out])


def _normalised(w: Wiring, rows: int, gain: int, bias: int, how: Any, eps: float) -> Sequence[int]:
    """Return the normalised rows, and then the statistics of the channels."""
    dtype = w.dtypes[rows]
    wide = torch.promote_types(dtype, torch.float32)

    def run(x: Tensor, gain: Any, bias: Any) -> Any:
        y, *moments = how(x.to(wide), gain, bias, eps)
        return (y.to(dtype), *moments) if moments else y.to(dtype)

    moments = [w.value((), wide) for _ in range(2 if how is by_channel else 0)]
    outputs = w.value(w.shapes[rows], dtype), *moments
    w.add(
        Node(
            run, (rows, gain, bias), outputs, forms=[None, ROW, ROW], rowwise=how is by_row, calls=4
        )
    )
    return outputs


def _channels_first(w: Wiring, rows: int, shape: Sequence[int]) -> int:
    """Turn rows of channels into ``[samples, channels, *size]``, without moving any memory."""
    if len(shape) == 2:
        return rows
    size = shape[0], *shape[2:]
    return w.apply(lambda y: y.unflatten(1, size).movedim(-1, 2), [rows], shape, kind="view")


def _on_all_samples(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Run a layer with shared weights on the samples of all tasks together."""

    def run(x: Tensor, *weights: Any) -> Tensor:
        return layer(channels_last(x.flatten(0, 1)), *weights).unflatten(0, x.shape[:2])

    return run


LAYERS: dict[Any, Callable[..., int | None]] = {
    aten.linear.default: linear,
    aten.embedding.default: embedding,
    aten.convolution.default: convolution,
    aten.batch_norm.default: batch_norm,
    aten.layer_norm.default: layer_norm,
}
"""Each returns the value of the result, or None to leave the operator to ``vmap``."""
