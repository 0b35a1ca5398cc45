"""Operations that combine entries: along an axis, within an image, or into a loss."""

import torch
from torch import Tensor

from robustopt._torch.dispatch import aten
from robustopt.batching.guards import Refusal
from robustopt.batching.nodes import Builder, Ref, Step
from robustopt.batching.rules import by_vmap, rule

_REDUCTIONS = {
    aten.mse_loss.default: 2,
    aten.smooth_l1_loss.default: 2,
    aten.huber_loss.default: 2,
    aten.binary_cross_entropy.default: 3,
    aten.binary_cross_entropy_with_logits.default: 4,
}
"""Losses with a term for each entry, and the place of their argument ``reduction``."""
_MEAN = 1


@rule("sum mean")
def total(b: Builder, step: Step) -> int | None:
    x, axes = step.args[0], step.args[1] if step.args[1:] else None
    if x not in b.padded or b.spares_rows(step) or not b.shapes[x] or step.kwargs:
        return by_vmap(b, step, b.spares_rows(step))
    return _of_real_samples(b, x, axes, step.op.overloadpacket is aten.mean, step.outputs[0])


@rule(
    """_softmax _log_softmax _safe_softmax amax amin max min argmax argmin logsumexp prod
    norm var std var_mean std_mean linalg_vector_norm cumsum cumprod any all sort topk glu"""
)
def along_an_axis(b: Builder, step: Step) -> None:
    by_vmap(b, step, b.spares_rows(step))


@rule(
    """max_pool1d max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_max_pool2d
    _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_nearest1d upsample_nearest2d
    upsample_bilinear2d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    pixel_shuffle pixel_unshuffle im2col"""
)
def within_each_image(b: Builder, step: Step) -> None:
    by_vmap(b, step, rowwise=True)


@rule(
    """cross_entropy_loss nll_loss_nd mse_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits"""
)
def loss(b: Builder, step: Step) -> int | None:
    op, (x, y, *rest), (out,) = step.op, step.args, step.outputs
    if op is aten.cross_entropy_loss.default and rest[0] is not None and rest[3]:
        raise Refusal("smooths labels under class weights, which selects by a mask")
    if not b.shapes[out] and b.shapes[y] and b.padded.issuperset([x, y]):
        if op in _REDUCTIONS:
            place, terms = _REDUCTIONS[op], b.value(b.shapes[x], b.dtypes[out])
            args = *step.args[:place], 0, *step.args[place + 1 :]
            by_vmap(b, step._replace(args=args, outputs=(terms,)), rowwise=True)
            return _of_real_samples(b, terms, None, step.args[place] == _MEAN, out)
        if b.dtypes[y] == torch.long:  # The padding gets the label that the loss ignores.
            y = b.apply(
                lambda y, mask: y.where(_against(mask, y), rest[2]),
                [y, b.mask],
                b.shapes[y],
                rowwise=True,
            )
            return by_vmap(b, step._replace(args=(x, Ref(y), *rest)), kind="masked")
    return by_vmap(b, step, rowwise=bool(b.shapes[out]))


def _of_real_samples(b: Builder, x: int, axes: list[int] | None, is_mean: bool, out: int) -> int:
    shape, rank = b.shapes[out], len(b.shapes[x])
    dims = [axis % rank + 1 for axis in axes or range(rank)]

    def run(x: Tensor, mask: Tensor) -> Tensor:
        real = _against(mask, x).expand_as(x)
        summed = x.where(real, False).sum(dims)
        return (summed / real.sum(dims) if is_mean else summed).reshape(len(x), *shape)

    return b.apply(run, [x, b.mask], shape, b.dtypes[out], kind="masked", calls=3)


def _against(mask: Tensor, x: Tensor) -> Tensor:
    return mask.view(*mask.shape, *[1] * (x.ndim - 2))
