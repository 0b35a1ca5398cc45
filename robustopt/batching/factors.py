"""The weight of a linear layer in a batch of tasks: a shared prior plus each task's thin factors.

A gradient step adds ``inputs^T grads`` to a weight. While those rows are few beside the layer's
widths, it is cheaper to keep them than to give each task a copy::

    x (prior + inputs^T gradients) = x prior + (x inputs^T) gradients
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST = 2**13
"""Below this many weights, the extra operations cost more than the copies."""


class Factors(NamedTuple):
    """``[tasks, rank, inputs]`` and ``[tasks, rank, outputs]``, with the rates in the gradients."""

    inputs: Tensor
    grads: Tensor


class Matrix:
    """Multiplies rows ``[tasks, rows, inputs]`` by each task's weight. It never changes.

    Args:
        base: ``[inputs, outputs]``, or one of those for each of some equal groups of tasks.
        fixed: The steps on inputs that are the same at every step, whose rank does not grow.
        moving: The other steps.
        known: Products that do not depend on the steps, for the inputs of the first pass.
    """

    __slots__ = ("base", "fixed", "known", "moving")

    def __init__(
        self,
        base: Tensor,
        fixed: Factors | None = None,
        moving: Factors | None = None,
        known: dict[str, Any] | None = None,
    ) -> None:
        self.base, self.fixed, self.moving = base, fixed, moving
        self.known = {} if known is None else known

    def __call__(self, x: Tensor, bias: Tensor | None = None, recurs: bool = False) -> Tensor:
        """Return ``x W + bias``. If ``x`` recurs at every step, its products are made once."""
        base = self.base
        if base.ndim == 3 and not (self.fixed or self.moving) and len(base) == len(x):
            return self._each(x, bias)
        y = self._once("base", x, base, self._product, recurs)
        if self.fixed:
            rows = self.fixed.inputs
            overlap = self._once("rows", x, rows, self._overlap, recurs and x is rows)
            y = torch.baddbmm(y, overlap, self.fixed.grads)
        if self.moving:
            y = torch.baddbmm(y, self._overlap(x, self.moving.inputs), self.moving.grads)
        # Each call has a result of its own, at which a gradient can be taken.
        return y.view_as(y) if bias is None else y + bias

    def vjp(self, grads: Tensor) -> Tensor:
        """Return ``grads W^T``."""
        product = self._product(grads, self.base.mT)
        for factors in self.fixed, self.moving:
            if factors:
                product = torch.baddbmm(product, torch.bmm(grads, factors.grads.mT), factors.inputs)
        return product

    def stepped(self, inputs: Tensor, grads: Tensor, recurs: bool) -> "Matrix":
        """Return ``W + inputs^T grads``."""
        fixed, moving, kind = self.fixed, self.moving, type(self)
        if recurs and fixed and fixed.inputs is inputs:
            fixed = Factors(inputs, fixed.grads + grads)
            return kind(self.base, fixed, moving, self.known)
        rank = inputs.shape[1] + (moving.inputs.shape[1] if moving else 0)
        if not self.pays(self.base.shape[-2:], rank, recurs):
            return kind(self._added(self.dense(), inputs, grads))
        new = Factors(inputs, grads)
        if recurs and not fixed:
            return kind(self.base, new, moving, self.known)
        if moving:
            new = Factors(*(torch.cat(pair, 1) for pair in zip(moving, new, strict=True)))
        return kind(self.base, fixed, new, self.known)

    def transposed(self) -> "Matrix":
        """Return ``W^T``, for a layer that is tied to another's transpose."""
        fixed, moving = (f and Factors(f.grads, f.inputs) for f in (self.fixed, self.moving))
        return type(self)(self.base.mT, fixed, moving)

    def dense(self) -> Tensor:
        """Return the weight as one tensor."""
        weight = self.base
        for factors in self.fixed, self.moving:
            if factors:
                weight = self._added(weight, *factors)
        return weight

    @staticmethod
    def pays(shape: tuple[int, ...], rank: int, recurs: bool) -> bool:
        """Tell whether factors of this rank are cheaper than a copy for each task."""
        inputs, outputs = shape
        if inputs * outputs < SMALLEST:
            return False
        return rank <= inputs if recurs else rank * (inputs + outputs) <= inputs * outputs

    def _once(self, key: str, x: Tensor, other: Tensor, product: Any, recurs: bool) -> Tensor:
        seen, tracked, result = self.known.get(key, (None, None, None))
        if seen is not x or tracked != torch.is_grad_enabled():
            result = product(x, other)
            if recurs and seen is None:
                self.known[key] = x, torch.is_grad_enabled(), result
        return result

    def _each(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return torch.bmm(x, self.base) if bias is None else torch.baddbmm(bias, x, self.base)

    def _product(self, x: Tensor, base: Tensor) -> Tensor:
        if base.ndim == 2:
            return torch.mm(x.flatten(0, 1), base).unflatten(0, x.shape[:2])
        if base.shape[0] == x.shape[0]:
            return torch.bmm(x, base)
        return torch.bmm(x.reshape(len(base), -1, x.shape[2]), base).view(*x.shape[:2], -1)

    def _overlap(self, x: Tensor, rows: Tensor) -> Tensor:
        return torch.bmm(x, rows.mT)

    def _added(self, weight: Tensor, inputs: Tensor, grads: Tensor) -> Tensor:
        weight = for_each(weight, inputs.shape[0])
        if inputs.shape[2] > grads.shape[2]:
            # This way round, the wider factor's gradient comes out in its own layout.
            return torch.baddbmm(weight.mT, grads.mT, inputs).mT
        return torch.baddbmm(weight, inputs.mT, grads)


class Small(Matrix):
    """A matrix of which each task has a copy from the start, ``[tasks, inputs, outputs]``."""

    __slots__ = ()

    def __call__(self, x: Tensor, bias: Tensor | None = None, recurs: bool = False) -> Tensor:
        return torch.bmm(x, self.base) if bias is None else torch.baddbmm(bias, x, self.base)

    def vjp(self, grads: Tensor) -> Tensor:
        return torch.bmm(grads, self.base.mT)

    def stepped(self, inputs: Tensor, grads: Tensor, recurs: bool) -> "Matrix":
        return Small(torch.baddbmm(self.base, inputs.mT, grads))


class Table(Matrix):
    """An embedding: a linear layer whose rows ``[tasks, rows]`` are the numbers of unit vectors."""

    __slots__ = ()

    def _each(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._product(x, self.base)

    def _product(self, x: Tensor, base: Tensor) -> Tensor:
        if base.ndim == 2:
            return F.embedding(x, base)
        index = x.reshape(len(base), -1, 1).long().expand(-1, -1, base.shape[2])
        return base.gather(1, index).view(*x.shape, -1)

    def _overlap(self, x: Tensor, rows: Tensor) -> Tensor:
        return (x[:, :, None] == rows[:, None]).to(self.base.dtype)

    def _added(self, weight: Tensor, inputs: Tensor, grads: Tensor) -> Tensor:
        index = inputs[..., None].long().expand_as(grads)
        return for_each(weight, len(inputs)).scatter_add(1, index, grads)


class Form(NamedTuple):
    """How a layer reads a parameter as a matrix.

    Attributes:
        kind: `Matrix` or `Table`.
        order: The parameter's axes, with that of the outputs last.
    """

    kind: type[Matrix]
    order: tuple[int, ...]

    def packed(self, weight: Tensor) -> Tensor:
        """Return ``[..., inputs, outputs]``."""
        lead = weight.ndim - len(self.order)
        if self.order == (1, 0):
            return weight.mT
        return weight.permute(*range(lead), *(lead + a for a in self.order)).flatten(lead, -2)

    def unpacked(self, weight: Tensor, shape: torch.Size) -> Tensor:
        """Return ``[tasks, *shape]``."""
        if len(self.order) > 2:
            weight = weight.unflatten(1, [shape[axis] for axis in self.order[:-1]])
        return weight.permute(0, *(1 + self.order.index(axis) for axis in range(len(shape))))


def for_each(weight: Tensor, tasks: int) -> Tensor:
    """Give each task its group's matrix, as a view where all share one."""
    if weight.ndim == 2:
        return weight.expand(tasks, *weight.shape)
    groups = weight.shape[0]
    return weight if groups == tasks else weight.repeat_interleave(tasks // groups, 0)


LINEAR, TRANSPOSED = Form(Matrix, (1, 0)), Form(Matrix, (0, 1))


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
            bias = bias[:, None]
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

    def vjp(self, grad: Tensor, _y: Tensor, _x: Tensor, weight: Any, _bias: Any) -> Tensor:
        if not isinstance(weight, Matrix):
            return self._matrix(weight).vjp(grad)
        return weight(grad) if self.flips else weight.vjp(grad)

    def _matrix(self, weight: Tensor) -> Matrix:
        return self.form.kind(self.form.packed(weight))
