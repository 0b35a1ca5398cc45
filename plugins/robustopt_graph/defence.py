"""The default model's defences against shifted features and chosen edges. Both are trained."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt_graph.propagation import Step

_CROWDED = 8
"""The mean degree at which a gate is half as steep. On dense graphs it costs clean accuracy."""


@dataclass(frozen=True, eq=False)
class Defence:
    """Thirteen numbers, meta-learned across graphs against the attacks of `Attacker`.

    Attributes:
        log_knee: The logarithm of the knee under which `Reduction` shrinks an entry.
        gates: For each of three gates, the ``[2, 2]`` matrix ``W`` in `gated`. At zero it is open.
    """

    log_knee: Tensor
    gates: Tensor

    @classmethod
    def of(cls, numbers: Mapping[str, Any] | None = None) -> "Defence":
        """Return the defence that `numbers` gave; by default, the one that is shipped."""
        given = (numbers or _shipped()).items()
        return cls(**{name: torch.tensor(value, dtype=torch.float32) for name, value in given})

    def numbers(self) -> dict[str, Any]:
        """Return the numbers as lists."""
        return {name: value.tolist() for name, value in vars(self).items()}

    def gated(self, gate: int, step: Step, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the step with less weight on the edges whose ends disagree in ``x``::

            A_ij   = sigmoid(a f m / 2v (c_ij - m) + b), over its mean on the edges
            (a, b) = W [1, 2 (s - 2) / (s + 2)],   s = m^2 / v,   f = 1 / (1 + (d / 8)^4)

        ``c`` is the cosine, ``m`` its mean on the edges, ``v`` its mean square on all pairs, and
        ``d`` the mean degree. So ``m / v`` is the slope of the log-odds that a pair is linked and
        not random. Where ``x`` says nothing of the links, it is zero and every edge counts alike.
        """
        z = F.normalize(x)
        square = (z.T @ z / len(z)).square().sum() + 1e-12
        return step.gated(z, partial(_beliefs, self.gates[gate], square, len(z)))


def _beliefs(
    matrix: Tensor, square: Tensor, nodes: int, cosines: Tensor, weights: Tensor
) -> Tensor:
    shares = weights / (weights.sum() + 1e-12)
    usual = (shares * cosines).sum().clamp_min(0)
    signal, fading = usual.square() / square, 1 / (1 + (weights.sum() / nodes / _CROWDED) ** 4)
    steepness, bias = matrix[:, 0] + matrix[:, 1] * 2 * (signal - 2) / (signal + 2)
    beliefs = torch.sigmoid(steepness * fading * usual / (2 * square) * (cosines - usual) + bias)
    return beliefs / ((shares * beliefs).sum() + 1e-12)


@cache
def _shipped() -> dict[str, Any]:
    """Return what ``benchmarks/defence_prior.py`` made."""
    return dict(json.loads(files(__package__).joinpath("defence.json").read_text()))
