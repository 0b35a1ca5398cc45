"""Notes what a pass over the user's own code reads and counts, to compare it with a second one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from robustopt._torch.borrowing import Observer, setting
from robustopt._torch.trees import tensors


class Witness(Observer):
    """Keeps a checksum of the first data that a model gets in each turn of a loop.

    Later data may follow from the weights, which differ between the passes.
    """

    def __init__(self) -> None:
        self.seen: list[str] = []
        self.is_waiting = False

    def __call__(self, _: nn.Module | None, data: Any) -> None:
        if self.is_waiting and _WITNESS.get() is self:
            self.is_waiting = False
            given = (t for t in tensors(data) if t.grad_fn is None and not t.is_meta)
            sums = [
                (t.shape, f"{t.detach().float().sum():.4g}") for t in given if type(t) is Tensor
            ]
            self.seen.append(repr(sums))

    @contextmanager
    def watching(self) -> Iterator[None]:
        with setting(_WITNESS, self), register_module_forward_pre_hook(self):
            yield


_WITNESS: ContextVar[Witness | None] = ContextVar("witness", default=None)


def show(*data: Any) -> None:
    """Show the witness, if there is one, data that no module of the user's will be called with."""
    if (witness := _WITNESS.get()) is not None:
        witness(None, data)


def tallies(frame: FrameType) -> dict[str, float]:
    """Return a caller's sums of real numbers, and the lengths of its lists of them, by name."""
    found = {name: value for name, value in frame.f_locals.items() if not name.startswith("_")}
    for name, value in list(found.items()):
        if type(value) is dict:
            found |= {f"{name}[{key!r}]": item for key, item in value.items()}
        elif name == "self" and hasattr(value, "__dict__"):
            found |= {f"self.{key}": item for key, item in vars(value).items()}
    return {name: tally for name, value in found.items() if (tally := _tally(value)) is not None}


def _tally(value: Any) -> float | None:
    if type(value) is list:
        return len(value) if all(isinstance(v, float | Tensor) for v in value[-1:]) else None
    if type(value) is Tensor and value.ndim == 0 and not value.is_meta:
        return float(value.detach())
    return value if isinstance(value, float) or (type(value) is int and value == 0) else None
