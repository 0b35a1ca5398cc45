"""Implicit MAML (Rajeswaran et al., 2019), which is Eq. 1b of the paper."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from robustopt.algorithms.descent import Descent
from robustopt.algorithms.maml import MAML


class IMAML(MAML):
    """Descend ``loss + penalty / 2 * |w - prior|^2``, and differentiate its minimum.

    The meta-gradient is ``(I + H / penalty)^-1`` times the query gradient, where ``H`` is the
    support loss's Hessian at the adapted weights. It needs no graph of the steps, so memory does
    not grow with them, but it is exact only once they have converged. It runs under an
    `AdversarialAdapter`, which knows when the steps end.

    Args:
        module: The model.
        lr: The inner rate. It must be below ``2 / penalty``.
        penalty: The pull towards the prior, lambda.
        cg_steps: The most iterations of the conjugate-gradient solver, each of which costs one
            Hessian-vector product. A task stops at a direction without positive curvature.
        options: The keywords of `MAML`.
    """

    def __init__(
        self, module: nn.Module, lr: float, penalty: float = 2.0, cg_steps: int = 50, **options: Any
    ) -> None:
        super().__init__(module, lr, **options)
        if not (0 < penalty < float("inf") and cg_steps > 0):
            raise ValueError(
                f"penalty and cg_steps must be positive, not {penalty} and {cg_steps}."
            )
        self.penalty, self.cg_steps = penalty, cg_steps

    def descent(self) -> Descent:
        return replace(super().descent(), penalty=self.penalty, cg_steps=self.cg_steps)


def at_minimum(loss: Tensor, weights: Sequence[Tensor], steps: int, task_axes: int) -> list[Tensor]:
    """Return the weights, which minimise the loss, with the gradient that this fact gives them.

    The loss's gradient ``g`` stays zero, so whatever changes it moves the weights by ``-H^-1 dg``.
    """

    def flat(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.reshape(*part.shape[:task_axes], -1) for part in parts], -1)

    grad = flat(torch.autograd.grad(loss, weights, create_graph=True))

    def hessian(vector: Tensor) -> Tensor:
        return flat(torch.autograd.grad(grad, weights, vector, retain_graph=True))

    zero = _Solved.apply(grad, lambda vector: _conjugate_gradients(hessian, vector, steps))
    parts = zero.split([weight.shape[task_axes:].numel() for weight in weights], -1)
    return [w.detach() - part.view_as(w) for w, part in zip(weights, parts, strict=True)]


class _Solved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, solve: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.solve = solve
        return torch.zeros_like(grad)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grad: Tensor) -> Any:
        return ctx.solve(grad[0]), None


def _conjugate_gradients(product: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> Tensor:
    """Solve ``H x = b`` for each row of ``b``."""

    def dot(u: Tensor, v: Tensor) -> Tensor:
        return (u * v).sum(-1, True)

    x, residual, way, error = torch.zeros_like(b), b, b, dot(b, b)
    enough, is_active = error * torch.finfo(b.dtype).eps ** 1.5, error > 0
    for step in range(steps):
        curvature = dot(way, bent := product(way))
        is_convex = curvature > 0
        # Without positive curvature even the first step is taken, or no gradient would be left.
        size = (
            (error / curvature.abs())
            .nan_to_num(0, 0)
            .where(is_active & (is_convex | (step == 0)), 0)
        )
        x, residual, before = x + size * way, residual - size * bent, error
        is_active = is_active & is_convex & ((error := dot(residual, residual)) > enough)
        if b.is_cpu and not is_active.any():  # Elsewhere the check would stall the device.
            break
        way = (residual + error / before * way).where(is_active, 0)
    return x
