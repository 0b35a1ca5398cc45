"""The operators that are known to give each task of a batch what they would give it alone.

An operator can run under ``vmap`` and still differ, so nothing is here merely because it runs.
A test holds each one to a loop over tasks, through the second derivative.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

aten = torch.ops.aten


def _named(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


ALONG_A_DIM = _named(
    """_softmax _log_softmax _safe_softmax sum mean amax amin max min argmax argmin logsumexp prod
    norm var std var_mean std_mean linalg_vector_norm cumsum cumprod any all sort topk cat stack
    slice select split split_with_sizes unbind glu"""
)
"""These mix entries only along their argument ``dim``."""

ON_EACH_IMAGE = _named(
    """max_pool1d max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_max_pool2d
    _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_nearest1d upsample_nearest2d
    upsample_bilinear2d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    pixel_shuffle pixel_unshuffle im2col"""
)
"""These treat the entries of a batch's first axis separately."""

MAPPED = (
    ALONG_A_DIM
    | ON_EACH_IMAGE
    | _named(
        """t transpose permute expand repeat flip roll unfold diagonal diag_embed tril triu
        constant_pad_nd matmul bmm mv dot addmm baddbmm linear embedding convolution index
        index_select gather scatter scatter_add index_add one_hot cross_entropy_loss nll_loss_nd
        mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
        linalg_solve linalg_inv linalg_cholesky cholesky_solve linalg_solve_triangular"""
    )
)
"""These run under ``vmap``."""

ELEMENTWISE = _named(
    """_to_copy masked_fill where gelu silu mish elu celu softplus hardtanh hardswish hardsigmoid
    leaky_relu threshold log_sigmoid _prelu_kernel floor_divide rsub zeros_like ones_like full_like
    fill zero rand_like randn_like bernoulli dropout"""
)
"""These broadcast entry by entry, though not every release of torch tags them so."""

RESHAPES = _named("view _unsafe_view reshape squeeze unsqueeze")
NORMS = _named("batch_norm layer_norm")

KEPT = MAPPED | ELEMENTWISE | RESHAPES | NORMS
"""These are recorded whole. Any other is recorded as the operators that it is made of."""


def is_elementwise(op: Any) -> bool:
    # These want a tensor without axes, which a number for each task no longer is.
    if op in (aten.fill.Tensor, aten.copy.default):
        return False
    return op.overloadpacket in ELEMENTWISE or torch.Tag.pointwise in op.tags


def is_mapped(op: Any, args: Sequence[Any]) -> bool:
    if op is aten.cross_entropy_loss.default and args[2] is not None and args[5]:
        return False  # Smoothing with class weights selects by a mask.
    return op.overloadpacket in MAPPED


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def reads_values(op: Any, args: Sequence[Any]) -> bool:
    """Tell whether the operation gives Python a number, or a shape, that depends on values."""
    if op is aten.index.Tensor:
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    if op in (aten.one_hot.default, aten.where.default):
        return len(args) == 1 or args[1] < 0
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def pure_twin(op: Any) -> Any:
    """Return the operator that gives what one in place would write, if there is one."""
    packet = getattr(aten, op._opname[:-1], None) if op._opname.endswith("_") else None
    if packet is None or torch.Tag.inplace_view in op.tags:
        return None
    twins = (getattr(packet, name) for name in packet.overloads())
    return next((twin for twin in twins if _types(twin) == _types(op)), None)


def _types(op: Any) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments]


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def each_task(function: Callable[..., Any], spread: Sequence[bool], *inputs: Tensor) -> Any:
    """Apply ``vmap`` over the inputs that are spread over tasks, at a tenth of its usual cost."""
    _load_rules()
    tasks = inputs[spread.index(True)].shape[0]
    level = _functorch._vmap_increment_nesting(tasks, "error")
    try:
        pairs = zip(inputs, spread, strict=True)
        result = function(*(_functorch._add_batch_dim(x, 0, level) if s else x for x, s in pairs))
        if isinstance(result, Tensor):
            return _functorch._remove_batch_dim(result, level, tasks, 0)
        return [_functorch._remove_batch_dim(part, level, tasks, 0) for part in result]
    finally:
        _functorch._vmap_decrement_nesting()


@cache
def _load_rules() -> None:
    """Some of ``vmap``'s rules are written in Python, and load at its first call."""
    torch.vmap(torch.neg)(torch.zeros(1))


def is_item(op: Any) -> bool:
    return op is aten._local_scalar_dense.default


def kernel(op: Any) -> Callable[..., Any]:
    """Return what an operator calls, which spares a frame of Python."""
    return op._op
