"""Attention written out, since the fused kernels have no second derivative."""

import math

import torch
from torch import Tensor

from robustopt._torch.dispatch import aten
from robustopt.batching.rules import rewrite


@rewrite(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    query, key, value = (x.to(wide) for x in (query, key, value))  # As torch's kernels do.
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
        weights = aten._safe_softmax(scores, -1)
    return (torch.dropout(weights, dropout, True) @ value).to(dtype)
