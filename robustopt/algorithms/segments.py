"""Checkpoints a long inner loop, so that the graph of only one segment is in memory at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.borrowing import RandomState

Advance = Callable[[Sequence[Tensor], bool], Sequence[Tensor]]
"""``advance(state, tracked)`` takes a segment's steps, with their second-order graph if tracked."""


def checkpointed(advance: Advance, state: Sequence[Tensor], leaves: Sequence[Tensor]) -> Any:
    """Return the state after a segment, whose steps are taken again in the backward pass.

    torch's own checkpoint would not do, since each inner gradient would set off its recomputation.

    Args:
        advance: Takes the steps.
        state: The tensors that they change.
        leaves: All else that needs a gradient from them.
    """
    return _Segment.apply(advance, len(state), *state, *leaves)


class _Segment(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, advance: Advance, count: int, *given: Tensor) -> Any:
        device = given[0].device.type
        ctx.advance, ctx.random, ctx.leaves = advance, RandomState(), given[count:]
        ctx.casts = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        with torch.enable_grad():
            after = [tensor.detach() for tensor in advance(_released(given[:count]), False)]
        ctx.save_for_backward(*given[:count], *after)
        return tuple(after)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved = ctx.saved_tensors
        state, expected = _released(saved[: len(grads)]), saved[len(grads) :]
        with RandomState(), torch.autocast(*ctx.casts), torch.enable_grad():
            ctx.random.restore()
            after = ctx.advance(state, True)
        error, size = (
            sum(torch.dist(a, b) for a, b in zip(expected, other, strict=True))
            for other in (after, state)
        )
        if error > 0.05 * size:
            raise RuntimeError(
                "To keep within `memory`, inner steps are taken twice, but the model did not do "
                "the same again. Raise `memory`, or let the model keep no state between passes."
            )
        wanted = [*state, *ctx.leaves]
        return None, None, *torch.autograd.grad(after, wanted, grads, True, allow_unused=True)


def _released(state: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in state]
