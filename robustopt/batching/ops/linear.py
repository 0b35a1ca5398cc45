"""Matrix products. One that reads a weight becomes a `Product`, however it is written."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt._torch.dispatch import aten
from robustopt.batching.factors import LINEAR, TRANSPOSED, Form, Product, Table
from robustopt.batching.guards import Refusal
from robustopt.batching.nodes import ROW, Builder, Step
from robustopt.batching.rules import by_vmap, rewrite, rule


@rule("linear")
def linear(b: Builder, step: Step) -> int | None:
    (x, weight, bias), shape = step.args, b.shapes[step.outputs[0]]
    if len(b.shapes[weight]) != 2 or (bias is not None and b.shapes[bias] != b.shapes[weight][:1]):
        return by_vmap(b, step)
    adapts = [b.transposed.get(operand, operand) in b.adapted for operand in (x, weight)]
    if adapts == [True, False] and bias is None and len(b.shapes[x]) == 2:
        return b.apply(lambda y: y.mT, [_linear(b, weight, x, None)], shape, kind="view")
    return b.reshaped(_linear(b, x, weight, bias), shape)


@rule("embedding")
def embedding(b: Builder, step: Step) -> int:
    table, ids, *_ = step.args
    rows = b.reshaped(ids, [math.prod(b.shapes[ids])])
    return b.reshaped(product(b, rows, table, None, Form(Table, (0, 1))), b.shapes[step.outputs[0]])


@rule(
    """matmul bmm mv dot addmm baddbmm linalg_solve linalg_inv linalg_cholesky cholesky_solve
    linalg_solve_triangular"""
)
def algebra(b: Builder, step: Step) -> None:
    if step.kwargs.keys() & {"alpha", "beta"} and not b.dtypes[step.inputs[0]].is_floating_point:
        raise Refusal("scales a product of integers, which would round otherwise in a batch")
    by_vmap(b, step)


def product(b: Builder, rows: int, weight: int, bias: int | None, form: Form) -> int:
    run = Product(form)
    return b.apply(
        run,
        [b.broadcast(rows), weight, b.nothing if bias is None else bias],
        [b.shapes[rows][0], b.shapes[weight][form.order[-1]]],
        b.dtypes[weight],
        vjps=[run.vjp, None, lambda grad, *inputs: grad.sum(1, inputs[-1].ndim == 3)],
        forms=[None, form, ROW],
        rowwise=True,
    )


def _linear(b: Builder, x: int, weight: int, bias: int | None) -> int:
    rows = b.reshaped(x, [math.prod(b.shapes[x][:-1]), b.shapes[x][-1]])
    if weight in b.transposed:
        return product(b, rows, b.transposed[weight], bias, TRANSPOSED)
    return product(b, rows, weight, bias, LINEAR)


@rewrite(aten.matmul.default, aten.mm.default)
def matmul(x: Tensor, weight: Tensor) -> Any:
    return F.linear(x, weight.t()) if weight.ndim == 2 else NotImplemented


@rewrite(aten.addmm.default)
def addmm(bias: Tensor, x: Tensor, weight: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    plain = beta == alpha == 1 and bias.shape == weight.shape[1:]
    return F.linear(x, weight.t(), bias) if plain else NotImplemented


@rewrite(aten.einsum.default)
def einsum(equation: str, operands: list[Tensor], **_: Any) -> Any:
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


@rewrite(aten.linalg_solve.default)
def solve(matrix: Tensor, known: Tensor, **options: Any) -> Any:
    """With an axis of tasks, torch could no longer tell a vector from a matrix."""
    if known.ndim == 1 or known.shape == matrix.shape[:-1]:
        return torch.linalg.solve(matrix, known[..., None], **options)[..., 0]
    if known.ndim < matrix.ndim:
        return torch.linalg.solve(matrix, known[None], **options)
    return NotImplemented


@rewrite(aten.embedding.default)
def padded_embedding(
    table: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Any:
    if by_frequency or sparse:
        raise Refusal("has an embedding with sparse or rescaled gradients")
    if padding < 0:
        return NotImplemented
    rows = aten.embedding(table, ids)
    return torch.where((ids == padding).unsqueeze(-1), aten.detach(rows), rows)
