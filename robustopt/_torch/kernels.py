"""Steers torch away from the kernels whose second derivative is missing or wrong."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _autograd
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from robustopt._torch.dispatch import aten, is_tracing

_BY_SIZE = "use_mm_for_euclid_dist_if_necessary"
_REDUCTIONS = "none", "mean", "sum"
_INTERPOLATIONS, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel treats the norm as a constant in its second derivative."""
    others = [axis for axis in range(direction.ndim) if dim == -1 or axis != dim % direction.ndim]
    norm = torch.linalg.vector_norm(direction, 2, others, dim != -1) if others else direction.abs()
    return direction * (length / norm)


def _hardsigmoid(x: Tensor, inplace: bool = False) -> Tensor:
    y = F.relu6(x + 3) / 6
    return x.copy_(y) if inplace else y


def _embedding_bag(ids: Tensor, table: Tensor, offsets: Any, mode: str, **how: Any) -> Tensor:
    weights, padding = how["per_sample_weights"], how["padding_idx"]
    options = (how[key] for key in ("max_norm", "norm_type", "scale_grad_by_freq", "sparse"))
    rows = F.embedding(ids, table, None, *options)
    rows = (rows if weights is None else rows * weights[..., None]).flatten(0, -2)
    if offsets is None:
        count, bags = len(ids), torch.arange(ids.numel(), device=ids.device) // ids.shape[1]
    else:
        count = len(offsets) - how["include_last_offset"]
        bags = torch.bucketize(torch.arange(len(ids), device=ids.device), offsets, right=True) - 1
    # Padding goes to one more bag, which is dropped.
    bags = bags if padding is None else bags.where(ids.flatten() != padding % len(table), count)
    sums, index = rows.new_zeros(count + 1, table.shape[1]), bags[:, None].expand_as(rows)
    if mode == "max":
        return sums.scatter_reduce(0, index, rows, "amax", include_self=False)[:count]
    sizes = sums.scatter_add(0, index, torch.ones_like(rows)).clamp_min(1) if mode == "mean" else 1
    return (sums.scatter_add(0, index, rows) / sizes)[:count]


def _cdist(x: Tensor, y: Tensor, p: float = 2.0, compute_mode: str = _BY_SIZE) -> Tensor:
    if not (x.requires_grad or y.requires_grad or is_tracing()):
        return torch.cdist(x, y, p, compute_mode)
    differences = x[..., None, :] - y[..., None, :, :]
    apart = differences.detach().any(-1)  # The norm's second derivative is NaN at zero.
    return torch.linalg.vector_norm(differences.where(apart[..., None], 1), p, -1) * apart


def _grid_sample(x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: Any) -> Any:
    if x.ndim != 4 or x.itemsize < 4:
        return F.grid_sample(x, grid, mode, padding_mode, align_corners)
    how = _INTERPOLATIONS.index(mode), _PADDINGS.index(padding_mode)
    return decomposition_table[aten.grid_sampler_2d.default](x, grid, *how, bool(align_corners))


def _multi_margin_loss(x: Tensor, y: Tensor, p: int, margin: float, **how: Any) -> Tensor:
    decomposition = decomposition_table[aten.multi_margin_loss.default]
    return decomposition(x, y, p, margin, how["weight"], _REDUCTIONS.index(how["reduction"]))


DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    torch._weight_norm: _weight_norm,
    F.hardsigmoid: _hardsigmoid,
    F.embedding_bag: _embedding_bag,
    torch.cdist: _cdist,
    F.grid_sample: _grid_sample,
    F.multi_margin_loss: _multi_margin_loss,
}
"""Functions said in operations that have a second derivative."""


class Kernels(TorchFunctionMode):
    """Makes the passes of one model twice differentiable.

    Watching every call takes time, so it goes on only if a watched pass has shown a need.
    """

    def __init__(self, is_recurrent: bool) -> None:
        super().__init__()
        self._is_recurrent, self._is_needed = is_recurrent, False

    @contextmanager
    def __call__(self, twice: bool, watch: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            if twice:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if twice and (watch or self._is_needed):
                stack.enter_context(self)
            if self._is_recurrent:  # In eval mode, cuDNN lacks even the first derivative.
                stack.callback(torch._C._set_cudnn_enabled, torch.backends.cudnn.enabled)
                torch._C._set_cudnn_enabled(False)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._is_needed |= _cancel_checkpoint() | (func in DECOMPOSITIONS)
        return DECOMPOSITIONS.get(func, func)(*args, **(kwargs or {}))


def _cancel_checkpoint() -> bool:
    """Keep the activations that a checkpoint would compute again, on other kernels.

    A second derivative keeps them in any case.
    """
    hooks = getattr(_autograd, "_top_saved_tensors_default_hooks", lambda _: None)(False)
    if not (hooks and hooks[0].__qualname__.startswith("_checkpoint_hook")):
        return False
    _autograd._pop_saved_tensors_default_hooks()
    _autograd._push_saved_tensors_default_hooks(lambda x: x.detach(), lambda x: x)
    return True
