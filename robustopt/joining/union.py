"""Joins a torch-geometric ``Data`` or ``Batch`` of each task into one."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robustopt.tasks import Ragged, padded, prefix_mask


class Union:
    """The disjoint union of each task's graphs, in which all tasks have equally many rows.

    Each task is padded with nodes that form one more graph, and with edges among those nodes. So a
    tensor with a row for each node, edge or graph can be viewed as ``[tasks, rows, ...]``.

    Args:
        graphs: That of each task.
        labelled: The number of targets of each task.

    Attributes:
        data: What the model gets.
    """

    def __init__(self, graphs: Sequence[Any], labelled: Sequence[int]) -> None:
        first, self.tasks, self._samples = graphs[0], len(graphs), max(labelled)
        self._labelled, self._widths = tuple(labelled), dict[tuple[int, ...], int]()
        stores = [graph.to_dict() for graph in graphs]
        nodes = tuple(graph.num_nodes for graph in graphs)
        width, self.data = self._width(nodes), copy.copy(first)
        self._device = first.edge_index.device
        starts = torch.arange(self.tasks, device=self._device)[:, None]
        for key, example in stores[0].items():
            parts = [store[key] for store in stores]
            if key in ("batch", "ptr") or not (isinstance(example, Tensor) and example.ndim):
                del self.data[key]
            elif first.__cat_dim__(key, example) == 0:
                counts = tuple(map(len, parts))
                self.data[key] = padded(parts, self._mask(counts)).flatten(0, 1)
            else:
                mask = self._mask(tuple(part.shape[1] for part in parts))
                ends, real = (
                    padded([part.T for part in parts], mask),
                    starts.new_tensor(nodes)[:, None],
                )
                spare = real + torch.arange(mask.shape[1], device=self._device) % (width - real)
                ends = ends.where(mask[..., None], spare[..., None]) + width * starts[..., None]
                self.data[key] = ends.flatten(0, 1).T.contiguous()
        self.data.num_nodes = self.tasks * width
        if "batch" in stores[0]:
            each = self._width(tuple(graph.num_graphs for graph in graphs))
            owners = padded([store["batch"] for store in stores], mask := self._mask(nodes))
            self.data.batch = (owners.where(mask, each - 1) + each * starts).flatten()
            numbers = torch.arange(self.tasks * each + 1, device=self._device)
            self.data.ptr = torch.searchsorted(self.data.batch, numbers)
            self.data._num_graphs = self.tasks * each

    @classmethod
    def of(cls, x: Ragged, y: Tensor, mask: Tensor | None) -> "Union":
        """Join the graphs of a batch, given its targets and their mask."""
        union = cls(x.values, [y.shape[1]] * len(y) if mask is None else mask.sum(1).tolist())
        union._samples = y.shape[1]
        return union

    def by_task(self, rows: Tensor) -> Tensor:
        """View a tensor of the model's as ``[tasks, rows, ...]``."""
        self._counts(rows)
        return rows.unflatten(0, (self.tasks, -1))

    def real(self, rows: Tensor) -> Tensor:
        """Tell which of those rows are no padding."""
        return prefix_mask(self._counts(rows), len(rows) // self.tasks, self._device)

    def labelled(self, outputs: Tensor) -> Tensor:
        """Return the outputs that the targets belong to, ``[tasks, samples, ...]``."""
        if self._counts(outputs) != self._labelled:
            raise TypeError("it gives no row of outputs for each target")
        rows = self.by_task(outputs)[:, : self._samples]
        if missing := self._samples - rows.shape[1]:  # The targets are padded for a larger batch.
            return torch.cat([rows, rows.new_zeros(self.tasks, missing, *rows.shape[2:])], 1)
        return rows

    def _width(self, counts: tuple[int, ...]) -> int:
        """Give each kind of row a width of its own, by which it can be recognised."""
        if counts not in self._widths:
            width = max(counts) + 1
            while width in self._widths.values() or width == max(self._labelled):
                width += 1
            self._widths[counts] = width
        return self._widths[counts]

    def _mask(self, counts: tuple[int, ...]) -> Tensor:
        return prefix_mask(counts, self._width(counts), self._device)

    def _counts(self, rows: Tensor) -> tuple[int, ...]:
        for counts, width in self._widths.items():
            if rows.shape[:1] == (width * self.tasks,):
                return counts
        if rows.shape[:1] == (sum(self._labelled),) and len(set(self._labelled)) == 1:
            return self._labelled
        raise TypeError("it has a tensor whose rows are neither nodes, edges nor graphs")
