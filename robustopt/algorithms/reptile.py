"""Reptile (Nichol et al., 2018)."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from robustopt._torch.cloning import Slots, clone_module
from robustopt.algorithms.descent import Descent
from robustopt.algorithms.maml import MAML
from robustopt.algorithms.optimizers import inner_optimizer


class Reptile(nn.Module):
    """Train a copy on each task, then move the prior towards it.

    The meta-objective is ``|prior - stopgrad(adapted)|^2 / 2``, whose gradient is Reptile's
    update, so any outer optimizer and both wrappers apply. It needs no query set.

    Args:
        module: The model.
        lr: The inner rate.
        optimizer: Builds the inner optimizer from parameters and ``lr``, such as
            ``torch.optim.Adam``. The default is plain gradient descent. Tasks are batched under
            the optimizers that `MAML` takes, unless they carry their state.
        carry_state: Start each task with the inner optimizer's state from the task before, as
            learn2learn's example does. Under an adapter, only a task whose meta-loss is
            backpropagated changes that state.
    """

    def __init__(
        self,
        module: nn.Module,
        lr: float,
        *,
        optimizer: Callable[..., torch.optim.Optimizer] | None = None,
        carry_state: bool = False,
    ) -> None:
        super().__init__()
        self.module = module
        self.lr = lr
        self.optimizer = optimizer
        self.carry_state = carry_state
        self._inner: torch.optim.Optimizer | None = None
        self._carried: dict[str, Any] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def descent(self) -> Descent:
        """Describe the inner update, if it `is_described`."""
        return MAML(self.module, self.lr, first_order=True, optimizer=self.optimizer).descent()

    @property
    def is_described(self) -> bool:
        """Whether the tasks are independent, and the inner optimizer is one that batches."""
        try:
            return inner_optimizer(self.optimizer) is None or not self.carry_state
        except (ValueError, TypeError, LookupError):  # It cannot even be built on other weights.
            return False

    def clone(self) -> "Reptile":
        """Return an independent copy to train."""
        twin = clone_module(self)
        slots = Slots(twin.module)
        slots.map(lambda weight: nn.Parameter(weight.detach().clone()))
        twin._inner = (self.optimizer or torch.optim.SGD)(list(slots), lr=self.lr)
        if self._carried:
            state = copy.deepcopy(self._carried["state"])
            twin._inner.load_state_dict({**twin._inner.state_dict(), "state": state})
        return twin

    def adapt(self, loss: Tensor, remember: bool = True) -> None:
        """Take one step of the inner optimizer. Call it on a clone."""
        if self._inner is None:
            raise RuntimeError("adapt() would overwrite the prior. Call it on a clone().")
        self._inner.zero_grad()
        loss.backward(inputs=self._inner.param_groups[0]["params"])
        self._inner.step()
        torch.clear_autocast_cache()  # It holds casts of the weights before the step.
        if self.carry_state and remember:
            self._carried["state"] = self._inner.state_dict()["state"]

    def get_extra_state(self) -> dict[str, Any]:
        return dict(self._carried)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._carried = dict(state)


@contextmanager
def provisionally(learners: Iterable[Any]) -> Iterator[Callable[[Any], None]]:
    """Take back what the block adds to Reptile's carried state. Yield a hook that adds it again."""
    carriers = [
        learner for learner in learners if isinstance(learner, Reptile) and learner.carry_state
    ]
    before = [learner.get_extra_state() for learner in carriers]
    after: list[Any] = []

    def restore(states: list[Any]) -> None:
        for learner, state in zip(carriers, states, strict=True):
            learner.set_extra_state(state)

    try:
        yield lambda _: restore(after)
    finally:
        after += (learner.get_extra_state() for learner in carriers)
        restore(before)


def reptile_objective(prior: Sequence[Tensor], adapted: Sequence[Tensor]) -> Tensor:
    """Return ``|prior - stopgrad(adapted)|^2 / 2``."""
    gaps = [
        (start - end.detach()).square().sum() for start, end in zip(prior, adapted, strict=True)
    ]
    return torch.stack(gaps).sum() / 2
