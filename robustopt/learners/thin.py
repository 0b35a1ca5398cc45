"""The weight of a linear layer in a batch of tasks: a shared prior plus each task's thin factors.

A gradient step adds ``inputs^T slopes`` to a weight. While those rows are few beside the layer's
widths, it is cheaper to keep them than to give each task a copy::

    x (prior + inputs^T slopes) = x prior + (x inputs^T) slopes
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST = 2**13
"""Below this many weights, the extra operations cost more than the copies."""


class Factors(NamedTuple):
    """``[tasks, rank, inputs]`` and ``[tasks, rank, outputs]``, with the rates in the slopes."""

    inputs: Tensor
    slopes: Tensor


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
            y = torch.baddbmm(y, overlap, self.fixed.slopes)
        if self.moving:
            y = torch.baddbmm(y, self._overlap(x, self.moving.inputs), self.moving.slopes)
        # Each call has a result of its own, at which a slope can be taken.
        return y.view_as(y) if bias is None else y + bias

    def pull(self, slopes: Tensor) -> Tensor:
        """Return ``slopes W^T``."""
        pulled = self._product(slopes, self.base.mT)
        for factors in self.fixed, self.moving:
            if factors:
                pulled = torch.baddbmm(pulled, torch.bmm(slopes, factors.slopes.mT), factors.inputs)
        return pulled

    def stepped(self, inputs: Tensor, slopes: Tensor, recurs: bool) -> "Matrix":
        """Return ``W + inputs^T slopes``."""
        fixed, moving, kind = self.fixed, self.moving, type(self)
        if recurs and fixed and fixed.inputs is inputs:
            fixed = Factors(inputs, fixed.slopes + slopes)
            return kind(self.base, fixed, moving, self.known)
        rank = inputs.shape[1] + (moving.inputs.shape[1] if moving else 0)
        if not self.pays(self.base.shape[-2:], rank, recurs):
            return kind(self._added(self.dense(), inputs, slopes))
        new = Factors(inputs, slopes)
        if recurs and not fixed:
            return kind(self.base, new, moving, self.known)
        if moving:
            new = Factors(*(torch.cat(pair, 1) for pair in zip(moving, new, strict=True)))
        return kind(self.base, fixed, new, self.known)

    def transposed(self) -> "Matrix":
        """Return ``W^T``, for a layer that is tied to another's transpose."""
        fixed, moving = (f and Factors(f.slopes, f.inputs) for f in (self.fixed, self.moving))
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

    def _added(self, weight: Tensor, inputs: Tensor, slopes: Tensor) -> Tensor:
        weight = for_each(weight, inputs.shape[0])
        if inputs.shape[2] > slopes.shape[2]:
            # This way round, the wider factor's gradient comes out in its own layout.
            return torch.baddbmm(weight.mT, slopes.mT, inputs).mT
        return torch.baddbmm(weight, inputs.mT, slopes)


class Small(Matrix):
    """A matrix of which each task has a copy from the start, ``[tasks, inputs, outputs]``."""

    __slots__ = ()

    def __call__(self, x: Tensor, bias: Tensor | None = None, recurs: bool = False) -> Tensor:
        return torch.bmm(x, self.base) if bias is None else torch.baddbmm(bias, x, self.base)

    def pull(self, slopes: Tensor) -> Tensor:
        return torch.bmm(slopes, self.base.mT)

    def stepped(self, inputs: Tensor, slopes: Tensor, recurs: bool) -> "Matrix":
        return Small(torch.baddbmm(self.base, inputs.mT, slopes))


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

    def _added(self, weight: Tensor, inputs: Tensor, slopes: Tensor) -> Tensor:
        index = inputs[..., None].long().expand_as(slopes)
        return for_each(weight, len(inputs)).scatter_add(1, index, slopes)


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
