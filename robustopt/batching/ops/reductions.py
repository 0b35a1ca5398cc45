"""Operations that combine entries: along an axis, within an image, or into a loss."""

from robustopt._torch.dispatch import aten
from robustopt.batching.guards import Refusal
from robustopt.batching.nodes import Builder, Step
from robustopt.batching.rules import by_vmap, rule


@rule(
    """_softmax _log_softmax _safe_softmax sum mean amax amin max min argmax argmin logsumexp prod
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
def loss(b: Builder, step: Step) -> None:
    if step.op is aten.cross_entropy_loss.default and step.args[2] is not None and step.args[5]:
        raise Refusal("smooths labels under class weights, which selects by a mask")
    by_vmap(b, step)
