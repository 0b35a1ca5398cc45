"""A running average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from robustopt._torch.borrowing import borrowed
from robustopt._torch.optimizers import lerp_all
from robustopt.sharpness.updates import Updates

_RECENCY = 3
"""Update ``t`` enters with the weight ``3 / (t + 2)``, so the last half of a run makes up 7/8."""


class Average:
    """Averages the trained weights, and the running statistics that follow from them.

    An update counts as the square of its number, so the average lengthens with the run and has no
    rate to tune. It is kept in at least single precision, since in half it would stop moving.

    Attributes:
        is_in_use: True while the model holds the averages.
    """

    def __init__(self, updates: Updates) -> None:
        self._updates = updates
        self._count = 0
        self._means: dict[int, Tensor] = {}
        self._kinds: list[Any] = []
        self._listed: list[Tensor] = []
        self.is_in_use = False

    @torch.no_grad()
    def update(self) -> None:
        tensors = self._tensors()
        live = list(tensors.values())
        if (kinds := [(id(t), t.dtype, t.device) for t in live]) != self._kinds:
            self._kinds, self._listed = kinds, self._means_of(tensors)
        if live:
            self._count += 1
            live = [t if t.itemsize > 2 else t.float() for t in live]
            lerp_all(self._listed, live, _RECENCY / (self._count + _RECENCY - 1))

    @contextmanager
    def used(self) -> Iterator[None]:
        """Give the model the averages inside the block."""
        tensors, before = self._tensors(), self.is_in_use
        counters = [buffer for buffer in self._norm_state() if not buffer.is_floating_point()]
        with borrowed([*tensors.values(), *counters]):
            try:
                self.is_in_use = True
                with torch.no_grad():
                    for place, tensor in tensors.items():
                        if self._count and self._fits(place, tensor):
                            tensor.copy_(self._means[place])
                yield
            finally:
                self.is_in_use = before

    def state_dict(self) -> dict[str, Any]:
        tensors = self._tensors()
        means = dict(zip(map(str, tensors), self._means_of(tensors), strict=True))
        return {"count": self._count, **means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means = {int(key): mean.clone() for key, mean in state.items() if key != "count"}
        self._kinds = []
        self._count = state["count"] if self._means else 0

    def _norm_state(self) -> list[Tensor]:
        norms = self._updates.surroundings.norms if self._updates.choices.average else []
        return [buffer for layer in norms for buffer in layer.buffers(recurse=False)]

    def _tensors(self) -> dict[int, Tensor]:
        """Return the weights by their places, and the statistics by places down from -1."""
        weights = self._updates.weights if self._updates.choices.average else []
        found = {n: w for n, w in enumerate(weights) if w.requires_grad and not is_lazy(w)}
        statistics = (b for b in self._norm_state() if not is_lazy(b) and b.is_floating_point())
        return found | {-place: buffer for place, buffer in enumerate(statistics, 1)}

    def _fits(self, place: int, tensor: Tensor) -> bool:
        return place in self._means and self._means[place].shape == tensor.shape

    def _means_of(self, tensors: dict[int, Tensor]) -> list[Tensor]:
        """Return the tensors' averages. That of a new tensor starts at its present value."""
        for place, tensor in tensors.items():
            wide = torch.promote_types(tensor.dtype, torch.float32)
            if self._fits(place, tensor):
                self._means[place] = self._means[place].to(tensor.device, wide)
            else:
                self._means[place] = tensor.detach().to(wide, copy=True)
        return [self._means[place] for place in tensors]
