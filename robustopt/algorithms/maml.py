"""Model-agnostic meta-learning (Finn et al., 2017)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from robustopt._torch.cloning import Slots, clone_module
from robustopt.algorithms.descent import Descent, Rate, at_step, descend
from robustopt.algorithms.optimizers import Factory, inner_optimizer


class MAML(nn.Module):
    """Learn a prior from which a few gradient steps solve a new task.

    It has learn2learn's two verbs, `clone` and `adapt`. Tied weights stay tied, and frozen or
    unused ones stay as they are.

    Args:
        module: The model.
        lr: The inner rate, alpha. An ``nn.Parameter`` is meta-learned with the model.
        first_order: Treat the inner gradients as constants.
        adapted: Names of the only submodules or parameters to adapt: ``["head"]`` gives ANIL.
            A frozen parameter adapts if it is named itself, and its prior stays fixed.
        optimizer: Builds the inner optimizer from parameters and ``lr``: torch's ``SGD``, ``Adam``
            or ``AdamW``, or a ``partial`` of one. The meta-gradient passes through its state.
        clip: Scales each task's inner gradient down to at most this norm.

    Examples:
        >>> maml = ro.MAML(torch.nn.Linear(1, 1), lr=0.1)
        >>> learner, x = maml.clone(), torch.ones(1, 1)
        >>> before = F.mse_loss(learner(x), 3 * x)
        >>> learner.adapt(before)
        >>> bool(F.mse_loss(learner(x), 3 * x) < before)
        True
    """

    optimizer: Factory | None = None
    clip: float | None = None
    _moments: Sequence[Tensor] = ()

    def __init__(
        self,
        module: nn.Module,
        lr: Rate,
        first_order: bool = False,
        *,
        adapted: Sequence[str] | None = None,
        optimizer: Factory | None = None,
        clip: float | None = None,
    ) -> None:
        super().__init__()
        if clip is not None and not clip > 0:
            raise ValueError(f"clip must be positive, not {clip}.")
        inner_optimizer(optimizer, clip)
        self.optimizer, self.clip = optimizer, clip
        if not isinstance(lr, Tensor) and not 0 <= lr < float("inf"):
            raise ValueError(f"lr must be finite and not negative, not {lr}.")
        self.module = module
        self._steps = 0
        self.lr = lr
        self.first_order = first_order
        self.adapted = [adapted] if isinstance(adapted, str) else adapted
        names = [name for name, _ in module.named_parameters()]
        for part in self.adapted or ():
            if not any(_within(name, part) for name in names):
                raise ValueError(f"adapted names {part!r}, but the parameters are {names}.")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def descent(self) -> Descent:
        """Describe the inner update with the settings as they are now."""
        parts = [""] if self.adapted is None else self.adapted
        rates = {
            name: self.lr
            for name, weight in self.module.named_parameters()
            if name in parts
            or (weight.requires_grad and any(_within(name, part) for part in parts))
        }
        if self.adapted and not rates:
            raise ValueError(
                f"All parameters of {self.adapted} are frozen, so nothing would adapt. Unfreeze "
                "them, or name each of them in `adapted`."
            )
        inner = inner_optimizer(self.optimizer, self.clip)
        return Descent(
            module=self.module, rates=rates, first_order=self.first_order, optimizer=inner
        )

    def clone(self) -> "MAML":
        """Return a copy to adapt. Gradients through it reach this learner's parameters."""
        twin = clone_module(self)
        Slots(twin.module).map(torch.clone)
        Slots(twin.module, self.adapted or ()).map(lambda weight: weight.clone().requires_grad_())
        return twin

    def adapt(self, loss: Tensor, first_order: bool | None = None) -> None:
        """Take one differentiable step down the loss. Call it on a clone."""
        if (descent := self.descent()).penalty:
            raise TypeError(f"{type(self).__name__} adapts only under an AdversarialAdapter.")
        rates = at_step(descent.schedule, self._steps)
        weights = list(Slots(self.module, rates))
        if any(isinstance(weight, nn.Parameter) for weight in weights):
            raise RuntimeError("adapt() would overwrite the prior. Call it on a clone().")
        second_order = not (self.first_order if first_order is None else first_order)
        grads: Any = torch.autograd.grad(
            loss, weights, create_graph=second_order, allow_unused=True
        )
        self._steps += 1
        if descent.optimizer is not None:
            grads, self._moments = descent.optimizer(
                weights, grads, self._moments, self._steps, 0, second_order
            )
        # A checkpointed pass is run again later, and must then find the weights that it had.
        self.module = clone_module(self.module)
        Slots(self.module, rates).fill(descend(weights, grads, list(rates.values())))


class MAMLPlusPlus(MAML):
    """MAML with a meta-learned rate for each parameter and step (Antoniou et al., 2019).

    The adapter's ``step_weights`` give the multi-step loss of that paper.

    Args:
        module: The model.
        lr: Where every rate begins.
        steps: How many steps have rates of their own. Any further step takes the last ones.
        first_order: Treat the inner gradients as constants.
        adapted: As for `MAML`.

    Attributes:
        rates: ``[steps, parameters]``, in the order of the model's parameters.
    """

    def __init__(
        self,
        module: nn.Module,
        lr: float,
        steps: int,
        first_order: bool = False,
        *,
        adapted: Sequence[str] | None = None,
    ) -> None:
        super().__init__(module, lr, first_order, adapted=adapted)
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}.")
        weights = list(module.parameters())
        self.rates = nn.Parameter(weights[0].new_full((steps, len(weights)), lr))

    def descent(self) -> Descent:
        descent, names = super().descent(), [name for name, _ in self.module.named_parameters()]
        first, *later = (
            {name: rate for name, rate in zip(names, row, strict=True) if name in descent.rates}
            for row in self.rates
        )
        return replace(descent, rates=first, later=later)


def _within(name: str, part: str) -> bool:
    return part in ("", name) or name.startswith(f"{part}.")
