"""The two passes of a sharpness-aware update, and the shift of the weights between them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

from robustopt._torch.borrowing import RandomState, scratch_buffers
from robustopt.adversaries import uphill

T = TypeVar("T")
Group = dict[str, Any]
Gradients = dict[Tensor, Tensor]


class TwoPasses(Generic[T]):
    """Yields tasks, and then the same ones with the same random numbers and scratch buffers."""

    def __init__(self, tasks: Iterable[T]) -> None:
        self._tasks = tasks
        self._seen: list[tuple[T, RandomState]] = []

    def first(self) -> Iterator[T]:
        for task in self._tasks:
            self._seen.append((task, RandomState()))
            yield task

    def second(self) -> Iterator[T]:
        with RandomState(), scratch_buffers():
            for task, random_state in self._seen:
                random_state.restore()
                yield task


@contextmanager
def fresh_gradients(weights: Sequence[Tensor]) -> Iterator[None]:
    """Start the block with no gradients, and put back those from before at its end."""
    earlier = [weight.grad for weight in weights]
    try:
        for weight in weights:
            weight.grad = None
        yield
    finally:
        for weight, gradient in zip(weights, earlier, strict=True):
            weight.grad = gradient


def gradients_of(weights: Iterable[Tensor]) -> Gradients:
    return {weight: weight.grad for weight in weights if weight.grad is not None}


@torch.no_grad()
def shift(
    groups: Sequence[Group], gradients: Gradients, radius: float, adaptive: bool | Literal["norm"]
) -> None:
    """Add ``rho T^2 g / |T g|`` to the groups' weights (Eq. 2)."""
    unit: Any = {False: lambda _: 1, True: Tensor.abs, "norm": Tensor.norm}[adaptive]
    moved = [(w, unit(w), group) for group in groups for w in group["params"] if w in gradients]
    ways = uphill([size * gradients[w].to_dense() for w, size, _ in moved]) if moved else []
    for (weight, size, group), way in zip(moved, ways, strict=True):
        sign = -1 if group.get("maximize") else 1
        weight.add_(size * way, alpha=sign * group.get("radius", radius))


def cosine(groups: Sequence[Group], first: Gradients, second: Gradients) -> float:
    """Return the cosine between two gradients of the groups' weights, or NaN if either is zero."""
    both = [w for group in groups for w in group["params"] if w in first and w in second]
    if not both:
        return torch.nan
    products = []
    for weight in both:
        wide = torch.promote_types(weight.dtype, torch.float32)
        pair = torch.stack([each[weight].to_dense().flatten() for each in (first, second)]).to(wide)
        products.append((pair @ pair.mH).real.to(both[0].device))
    gram = torch.stack(products).sum(0)
    return float(gram[0, 1] / gram.diagonal().sqrt().prod())
