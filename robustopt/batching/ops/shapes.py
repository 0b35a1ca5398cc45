"""Operations that view, move, join or pick entries."""

from typing import Any

import torch
from torch import Tensor

from robustopt._torch.dispatch import aten
from robustopt.batching.guards import Refusal
from robustopt.batching.nodes import Builder, Step
from robustopt.batching.rules import by_vmap, rewrite, rule


@rule("detach", always=True)
def detach(b: Builder, step: Step) -> int:
    return b.detached(step.args[0])


@rule("clone alias")
def copy(b: Builder, step: Step) -> int:
    return step.args[0]


@rule("view _unsafe_view reshape squeeze unsqueeze", always=True)
def reshape(b: Builder, step: Step) -> int:
    if step.op is aten.view.dtype:
        raise Refusal("views a tensor as another type")
    return b.reshaped(step.args[0], b.shapes[step.outputs[0]])


@rule("t transpose permute", always=True)
def transpose(b: Builder, step: Step) -> int | None:
    """Remember the transposes of matrices, so that a product can read the weight itself."""
    x, *how = step.args
    rank = len(b.shapes[x])
    if rank < 2:
        return x
    order = [axis % rank for axis in how[0]] if len(how) == 1 else list(range(rank))
    if len(how) != 1:
        first, second = how or (0, 1)
        order[first], order[second] = order[second], order[first]
    if order == sorted(order):
        return x
    if x in b.transposed:
        return b.transposed[x]
    axes = [0, *(axis + 1 for axis in order)] if x in b.batched else order
    shape = b.shapes[step.outputs[0]]
    new = b.apply(lambda x: x.permute(axes), [x], shape, kind="view", rowwise=order[0] == 0)
    if rank == 2:
        b.transposed[new] = x
    return new


@rule("expand")
def expand(b: Builder, step: Step) -> int | None:
    if b.shapes[step.args[0]] == b.shapes[step.outputs[0]]:
        return step.args[0]
    return by_vmap(b, step, kind="view")


@rule("slice select split split_with_sizes unbind")
def part(b: Builder, step: Step) -> None:
    by_vmap(b, step, b.spares_rows(step), "view")


@rule("one_hot")
def one_hot(b: Builder, step: Step) -> None:
    by_vmap(b, step, rowwise=bool(b.shapes[step.args[0]]))


@rule("cat stack gather scatter scatter_add")
def along_an_axis(b: Builder, step: Step) -> None:
    by_vmap(b, step, b.spares_rows(step))


@rewrite(aten.cat.default)
def cat(parts: list[Tensor], dim: int = 0) -> Any:
    """Torch lets an empty vector stand among tensors of any rank, as a cache begins."""
    real = [part for part in parts if part.shape != (0,)]
    is_plain = 0 < len(real) < len(parts) and len({part.dtype for part in parts}) == 1
    return torch.cat(real, dim) if is_plain else NotImplemented


@rule(
    """repeat flip roll unfold diagonal diag_embed tril triu constant_pad_nd index index_select
    index_add"""
)
def move(b: Builder, step: Step) -> None:
    by_vmap(b, step)
