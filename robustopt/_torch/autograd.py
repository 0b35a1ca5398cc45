"""Reads autograd's graph."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def reach(outputs: Iterable[Tensor], ends: Iterable[Tensor] = ()) -> dict[Tensor, None]:
    """Return the ends and the leaves that a gradient would reach without passing an end."""
    stops = {end.grad_fn: end for end in ends if end.grad_fn is not None}
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen, found = set(), []
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        if (tensor := stops.get(node, getattr(node, "variable", None))) is not None:
            found.append(tensor)
        else:
            waiting += (earlier for earlier, _ in node.next_functions)
    return dict.fromkeys(found)
