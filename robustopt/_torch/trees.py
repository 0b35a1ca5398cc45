"""Nested containers of tensors: tuples, lists, dicts and whatever registers with torch."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import (
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = ["tensors", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]


def tensors(*trees: Any) -> list[Tensor]:
    """Return the tensors in the containers, in order."""
    found = []
    for tree in trees:
        if isinstance(tree, Tensor):
            found.append(tree)
        elif tree is not None:
            found += [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    return found
