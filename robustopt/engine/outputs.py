"""Brings the results of plans and chunks into one batch, in the order of the tasks."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from robustopt._torch.trees import tree_map, tree_map_only
from robustopt.batching.guards import PLAIN
from robustopt.engine.jobs import Plan
from robustopt.tasks import Inputs, Tasks, joined, unbound


def assembled(tasks: Tasks, plans: Sequence[Plan], parts: Sequence[Any]) -> Any:
    """Join the plans' outputs as ``[tasks, queries, ...]``."""
    if plans[0].places is None:
        return joined(parts)
    rows, ordered = (task for part in parts for task in unbound(part, None)), {}
    for plan in plans:
        assert plan.places is not None
        # A part of the batch has padding of its own.
        kept, mask = plan.tasks.query_mask, tasks.query_mask
        for index, place in enumerate(plan.places.tolist()):
            row = next(rows)
            if kept is not None:
                row = tree_map_only(Tensor, partial(_real_rows, kept[index]), row)
            ordered[place] = placed(row, None if mask is None else mask[place, None])
    return joined([ordered[place] for place in range(len(tasks))])


def _real_rows(real: Tensor, rows: Tensor) -> Tensor:
    return rows[real] if rows.shape[:1] == real.shape else rows


def only_tensors(outputs: Any) -> Any:
    """Detach the outputs. In a mapping, an object such as a cache becomes None."""

    def kept(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach()
        if not isinstance(leaf, PLAIN) and not isinstance(outputs, Mapping):
            raise TypeError(
                f"The model returns a {type(leaf).__name__}, which cannot be stacked over tasks. "
                "Let it return tensors, or tuples or mappings of them."
            )
        return leaf if isinstance(leaf, PLAIN) else None

    return tree_map(kept, outputs)


def without_padding(x: Inputs, mask: Tensor | None) -> Inputs:
    """Put zeros where the mask has no sample."""
    if mask is None:
        return x
    return tree_map_only(
        Tensor, lambda t: t.masked_fill(~mask.view(*mask.shape, *[1] * (t.ndim - 2)), 0), x
    )


def placed(outputs: Any, mask: Tensor | None) -> Any:
    """Make a batch of one task's outputs, with zeros where the mask has no sample."""

    def place(tensor: Tensor) -> Tensor:
        if mask is None or not tensor.ndim or len(tensor) != mask.sum():
            return tensor[None]
        return tensor.new_zeros(*mask.shape, *tensor.shape[1:]).index_put_((mask,), tensor)

    return tree_map_only(Tensor, place, outputs)
