"""The loop's copy of a model, adapting to all tasks of a `Union` at once."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robustopt._torch.borrowing import LENDER
from robustopt._torch.cloning import Slots, clone_module
from robustopt._torch.trees import tree_map_only
from robustopt.algorithms.descent import Descent, Order
from robustopt.batching.ops.norms import track
from robustopt.joining.union import Union
from robustopt.joining.weights import PerTask, affine, values
from robustopt.learner import Change
from robustopt.learners.loop import DescentCopy
from robustopt.objectives import Objective
from robustopt.site import Site
from robustopt.tasks import Inputs


class JoinedCopy(DescentCopy):
    """Runs the model's own code, so torch-geometric's layers need no rules.

    Nothing here can see whether the model mixes the rows of different graphs. The audit does.

    Attributes:
        union: The graphs that the next passes run on.
    """

    task_axes = 1

    def __init__(self, descent: Descent, order: Order, site: Site, union: Union) -> None:
        super().__init__(descent, order, site)
        self.union, self._is_stock = union, False
        self.weights = self.prior = [w.expand(union.tasks, *w.shape) for w in self.weights]
        self._seen: dict[Any, list[Any]] | None = None if LENDER.get() else defaultdict(list)

    def run(self, function: Any) -> Any:
        clones: dict[int, Any] = {}
        twin = clone_module(self.twin, clones)
        weights: list[Any] = [PerTask(weight, self.union) for weight in self.weights]
        Slots(twin, self.originals).fill(weights)
        for layer in self.twin.modules():
            if type(layer) is nn.BatchNorm1d:
                own = clones[id(layer)]
                vars(own)["forward"] = partial(self._batch_norm, layer, own)
        return tree_map_only(Tensor, self.union.labelled, function(twin))

    def at_site(self, x: Inputs) -> Tensor:
        rows = super().at_site(x)
        self._real = self.union.real(rows)
        rows = self.union.by_task(rows)
        return rows * self._real.view(*self._real.shape, *[1] * (rows.ndim - 2))

    def samples(self, x: Inputs, objective: Objective) -> tuple[Tensor, Tensor | None]:
        return super().samples(x, objective)[0], self._real

    def altered(self, x: Inputs, change: Change) -> Inputs:
        return super().altered(x, lambda rows: change(self.union.by_task(rows)).flatten(0, 1))

    @contextmanager
    def scratch_buffers(self) -> Iterator[None]:
        seen, self._seen = self._seen, None
        try:
            yield
        finally:
            self._seen = seen

    def write_buffers(self) -> None:
        """Leave the running statistics as a loop would, which takes one task after the other."""
        for layer, passes in (self._seen or {}).items() if self.order is not Order.NONE else ():
            buffers = layer.running_mean, layer.running_var
            for buffer, moments in zip(buffers, zip(*passes, strict=True), strict=True):
                rows = torch.cat(moments, 1).flatten(0, 1)
                track(buffer, rows, [layer.momentum] * len(rows))
            layer.num_batches_tracked += self.union.tasks * len(passes)

    def _batch_norm(self, layer: Any, own: Any, x: Tensor) -> Tensor:
        if not layer.training and layer.running_mean is not None:
            z = (x - layer.running_mean) * (layer.running_var + layer.eps).rsqrt()
            return affine(z, own.weight, own.bias)
        if x.ndim != 2 or layer.momentum is None:
            raise TypeError("it has a BatchNorm over more than rows, or without momentum")
        rows, real = self.union.by_task(x), self.union.real(x).to(x.dtype)[:, None]
        count = real.sum(2, True)
        centred = rows - (mean := (shares := real / count) @ rows)
        variance = shares @ centred.square()
        if self._seen is not None and layer.running_mean is not None:
            self._seen[layer].append((mean.detach(), variance.detach() * count / (count - 1)))
        scale = (variance + layer.eps).rsqrt()
        if own.weight is None:
            return (centred * scale).flatten(0, 1)
        gain, bias = (values(self.union, w)[:, None] for w in (own.weight, own.bias))
        return torch.addcmul(bias, centred, scale * gain).flatten(0, 1)
