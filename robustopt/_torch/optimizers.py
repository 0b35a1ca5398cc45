"""What an optimizer that wraps another needs of torch's insides."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from robustopt._torch.trees import tensors

State = dict[str, Any]


def saving(optimizer: Optimizer, make: Callable[[], State]) -> State:
    """Make a state dict, between the optimizer's hooks."""
    for before in optimizer._optimizer_state_dict_pre_hooks.values():
        before(optimizer)
    state = make()
    for after in optimizer._optimizer_state_dict_post_hooks.values():
        state = state if (changed := after(optimizer, state)) is None else changed
    return state


def loading(optimizer: Optimizer, state: State, load: Callable[[State], None]) -> None:
    """Load a state dict, between the optimizer's hooks."""
    state = dict(state)
    for before in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state = state if (changed := before(optimizer, state)) is None else changed
    load(state)
    for after in optimizer._optimizer_load_state_dict_post_hooks.values():
        after(optimizer)


def stamp(slope: Tensor | None) -> tuple[int, int] | None:
    """Return what changes whenever a gradient is replaced or added to."""
    return None if slope is None else (id(slope), slope._version)


def is_scaler_calling() -> bool:
    """Tell whether a ``GradScaler`` is among the callers."""
    return any(
        isinstance(f.frame.f_locals.get("self"), torch.amp.GradScaler) for f in inspect.stack(0)
    )


@contextmanager
def others_untouched(own: Collection[Tensor]) -> Iterator[None]:
    """Undo what backward passes in the block add to the gradients of any other tensors.

    Only a pass's graph knows which those are, and torch has no hook for the start of one.
    """
    backward, mine = torch.autograd.backward, set(map(id, own))
    earlier = WeakIdKeyDictionary()

    def noting(outputs: Any, *args: Any, **kwargs: Any) -> None:
        for leaf in _leaves(tensors(outputs)):
            if id(leaf) not in mine and leaf not in earlier:
                earlier[leaf] = None if leaf.grad is None else leaf.grad.clone()
        backward(outputs, *args, **kwargs)

    torch.autograd.backward = noting  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.autograd.backward = backward
        for leaf, slope in earlier.items():
            leaf.grad = slope


def _leaves(outputs: list[Tensor]) -> Iterator[Tensor]:
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable
