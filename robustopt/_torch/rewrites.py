"""Operators said in plainer ones, so that the many ways to write a layer become one.

Each rewrite returns ``NotImplemented`` to leave a call as it is.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt._torch.kernels import weight_norm
from robustopt._torch.operators import aten
from robustopt._torch.recurrent import RECURRENT
from robustopt._torch.watching import Refusal


def _product(x: Tensor, weight: Tensor) -> Any:
    return F.linear(x, weight.t()) if weight.ndim == 2 else NotImplemented


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    plain = beta == alpha == 1 and bias.shape == weight.shape[1:]
    return F.linear(x, weight.t(), bias) if plain else NotImplemented


def _einsum(equation: str, operands: list[Tensor], **_: Any) -> Any:
    *terms, result = equation.replace(" ", "").replace("->", ",").split(",")
    if "->" in equation and len(operands) == 2:
        for order in slice(None), slice(None, None, -1):
            (rows, pair), (x, weight) = terms[order], operands[order]
            inner, outer = rows[-1:], result[-1:]
            distinct = len(set(letters := rows.replace("...", "") + outer)) == len(letters)
            if distinct and rows[:-1] == result[:-1] and pair in (outer + inner, inner + outer):
                weight = weight if pair[1] == inner else weight.t()
                return F.linear(x, weight) if x.shape[-1] == weight.shape[1] else NotImplemented
    return NotImplemented


def _embedding(
    table: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Any:
    """Under ``vmap`` only the first task's padding row is kept from learning."""
    if by_frequency or sparse:
        raise Refusal("has an embedding with sparse or rescaled gradients")
    if padding < 0:
        return NotImplemented
    rows = aten.embedding(table, ids)
    return torch.where((ids == padding).unsqueeze(-1), aten.detach(rows), rows)


def _attention(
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
    """The fused kernels have no second derivative."""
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
    return torch.dropout(weights, dropout, True) @ value


def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    y = F.layer_norm(grouped, grouped.shape[-1:], eps=eps).reshape(x.shape)
    channels = -1, *[1] * (x.ndim - 2)
    y = y if weight is None else y * weight.reshape(channels)
    return y if bias is None else y + bias.reshape(channels)


def _rms_norm(x: Tensor, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    if x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    squares = x.square().mean(list(range(-len(shape), 0)), True)
    y = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return y if weight is None else y * weight


def _feature_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    channels = x.new_ones(*x.shape[:2], *[1] * (x.ndim - 2))
    return x * torch.dropout(channels, p, True) if train and p else x


def _refused(*_: Any) -> Any:
    raise Refusal("fills a tensor in place with another")


def _new(fill: float) -> Callable[..., Tensor]:
    """Make a tensor that is like another without depending on it."""

    def make(like: Tensor, size: Any, value: Any = fill, **options: Any) -> Tensor:
        dtype, device = (options.get(key) or getattr(like, key) for key in ("dtype", "device"))
        return torch.full(size, value, dtype=dtype, device=device)

    return make


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.matmul.default: _product,
    aten.mm.default: _product,
    aten.addmm.default: _addmm,
    aten.einsum.default: _einsum,
    aten.embedding.default: _embedding,
    aten.scaled_dot_product_attention.default: _attention,
    aten.group_norm.default: _group_norm,
    aten.rms_norm.default: _rms_norm,
    aten._weight_norm.default: weight_norm,
    aten.feature_dropout.default: _feature_dropout,
    aten.masked_fill.Tensor: lambda x, mask, value: torch.where(mask, value.to(x), x),
    aten.masked_fill_.Tensor: _refused,
    aten.new_zeros.default: _new(0),
    aten.new_empty.default: _new(0),
    aten.new_ones.default: _new(1),
    aten.new_full.default: _new(0),
    **RECURRENT,
}
