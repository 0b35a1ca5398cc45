"""torch's optimizers as differentiable functions, for one task or for a batch of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

Settings = dict[str, Any]
Factory = Callable[..., torch.optim.Optimizer]


def _sgd(grad: Tensor, moments: Sequence[Tensor], count: int, s: Settings) -> list[Tensor]:
    if not s["momentum"]:
        return [grad]
    velocity = s["momentum"] * moments[0] + (1 - s["dampening"]) * grad if moments else grad
    return [grad + s["momentum"] * velocity if s["nesterov"] else velocity, velocity]


def _adam(grad: Tensor, moments: Sequence[Tensor], count: int, s: Settings) -> list[Tensor]:
    (first, second), before = s["betas"], moments or [torch.zeros_like(grad)] * 2
    mean, square = before[0].lerp(grad, 1 - first), before[1].lerp(grad * grad, 1 - second)
    # The smallest number keeps the derivative of the root finite at zero.
    root, bias = (square + torch.finfo(grad.dtype).tiny).sqrt(), (1 - second**count) ** 0.5
    return [mean / (root + s["eps"] * bias) * (bias / (1 - first**count)), mean, square]


_RULES = {torch.optim.SGD: _sgd, torch.optim.Adam: _adam, torch.optim.AdamW: _adam}
"""Each returns the direction to step against, and then the new moments."""


@dataclass(frozen=True, eq=False)
class InnerOptimizer:
    """Turns the gradients of an inner loop into the directions of its steps.

    Attributes:
        rule: One of the update rules above.
        settings: The keywords of the torch optimizer.
        clip: The largest norm of a task's gradient, as in ``clip_grad_norm_``.
    """

    rule: Callable[..., list[Tensor]]
    settings: Settings
    clip: float | None

    def __call__(
        self,
        weights: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        moments: Sequence[Tensor],
        count: int,
        task_axes: int,
        tracked: bool,
    ) -> tuple[list[Tensor | None], list[Tensor]]:
        """Return the directions of update number ``count``, from 1, and the moments after it.

        Unless they are ``tracked``, the directions are constants to the meta-gradient.
        """
        used = {place: grad for place, grad in enumerate(grads) if grad is not None}

        def flat(parts: Any) -> Tensor:
            whole = torch.cat([part.reshape(*part.shape[:task_axes], -1) for part in parts], -1)
            return whole.to(torch.promote_types(whole.dtype, torch.float32))

        grad, decay = flat(used.values()), self.settings["weight_decay"]
        if self.clip is not None:
            grad = grad * (self.clip / (grad.norm(dim=-1, keepdim=True) + 1e-6)).clamp(max=1)
        shrink = decay * flat(weights[place] for place in used) if decay else None
        shrink = shrink if shrink is None or tracked else shrink.detach()
        is_decoupled = self.settings["decoupled_weight_decay"]
        grad = grad if shrink is None or is_decoupled else grad + shrink
        way, *moments = self.rule(grad, moments, count, self.settings)
        way = way + shrink if shrink is not None and is_decoupled else way
        parts = iter(way.split([each.shape[task_axes:].numel() for each in used.values()], -1))
        return [
            g if g is None else next(parts).to(g.dtype).reshape(g.shape) for g in grads
        ], moments


@lru_cache
def inner_optimizer(factory: Factory | None, clip: float | None = None) -> InnerOptimizer | None:
    """Return what does as the torch optimizer from ``factory(parameters, lr=...)`` would.

    Raises:
        ValueError: If that optimizer, or a setting of it, is not written out here.
    """
    if factory is None and clip is None:
        return None
    probes = [nn.Parameter(torch.zeros(shape, device="cpu")) for shape in ([1], [1, 1])]
    made = (factory or torch.optim.SGD)(probes, lr=0.125)
    settings = {"decoupled_weight_decay": type(made) is torch.optim.AdamW, **made.param_groups[0]}
    is_plain = len(settings.pop("params")) == 2 and settings["lr"] == 0.125
    if type(made) not in _RULES or not is_plain or settings["maximize"] or settings.get("amsgrad"):
        raise ValueError(
            f"This {type(made).__name__} cannot be differentiated through. Use torch's SGD, Adam "
            "or AdamW, with one parameter group at the learner's lr, without maximize or amsgrad."
        )
    return InnerOptimizer(_RULES[type(made)], settings, clip)
