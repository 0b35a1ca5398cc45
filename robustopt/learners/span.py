"""The span learner: adapt a wide first layer in the few directions that it can move in.

A gradient step adds multiples of the support samples to the rows of the first weight ``W``, and an
ℓ2 gradient attack adds multiples of those rows to the samples. So nothing leaves the span of ``W``
and the support set, and a stacked learner can run in orthonormal coordinates of that span.

With the spanning rows ``B`` and the Cholesky factor ``L`` of ``B B^T``, the orthonormal basis is
``L^-1 B``. It is never formed, and it is a constant to the meta-gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import solve_triangular, vector_norm

from robustopt._torch.trees import tensors
from robustopt.algorithms.descent import Order
from robustopt.batching.factors import Matrix, Small
from robustopt.learners.stacked import Feed, StackedLearner
from robustopt.objectives import Objective
from robustopt.tasks import Inputs


class SpanLearner(StackedLearner):
    """A stacked learner whose inputs and first weight are coordinates in each task's span.

    Where no sample is shifted, the support set alone spans enough.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert self.layout.entry is not None
        self._name, self._form = self.layout.entry
        self._attacked = self.layout.support.site in self.layout.support.arguments
        wide = self._form.packed(self._stacked(self._name)).mT
        wide = wide.detach() if self.order is Order.NONE else wide
        self._wide = wide if wide.ndim == 3 else wide[None]

    def support(self, x: Inputs, mask: Tensor | None) -> Feed:
        self._samples = samples = _rows(x)
        products, gram = self._apply(samples), samples @ samples.mT
        if self._attacked:
            rows = self._wide.detach() @ self._wide.mT
            rows = rows.repeat_interleave(len(samples) // len(rows), dim=0)
            gram = torch.cat([products.detach(), gram], dim=2)
            products = torch.cat([rows, products], dim=1)
            gram = torch.cat([products.detach().mT, gram], dim=1)
        self._factor = _factorise(gram)
        self._weight = weight = solve_triangular(self._factor, products, upper=False).contiguous()
        if self.layout.forms[self._name] is None:
            weight = self._form.unpacked(weight, self.layout.shapes[self._name])
            first: Any = weight if weight.requires_grad else weight.detach().requires_grad_()
        else:
            first = Small(weight)
        self.state[self._name] = self._first[self._name] = first
        return super().support(self._factor[:, -samples.shape[1] :].contiguous(), mask)

    def query(self, x: Inputs, mask: Tensor | None, attacked: bool) -> Feed:
        """The first layer gives ``query W^T + coordinates (adapted - prior)``."""
        query, adapted = _rows(x), self.state[self._name]
        adapted = adapted.dense() if isinstance(adapted, Matrix) else self._form.packed(adapted)
        outputs, products = self._apply(query), self._samples @ query.mT
        if self._attacked:
            products = torch.cat([outputs.detach().mT, products], dim=1)
        inside = solve_triangular(self._factor, products, upper=False).mT
        offset = torch.baddbmm(outputs, inside, self._weight, alpha=-1)
        if self._attacked and attacked:
            # One more coordinate, which the model ignores, gives each query its full length.
            outside = vector_norm(query, dim=-1).square() - inside.square().sum(-1)
            inside = torch.cat([inside, outside.clamp_min(0).sqrt()[..., None]], dim=-1)
            adapted = F.pad(adapted, (0, 0, 0, 1))
        self.state[self._name] = _Offset(adapted, known={"offset": offset})
        return super().query(inside, mask, attacked)

    def samples(self, x: Feed, objective: Objective) -> tuple[Tensor, Tensor | None]:
        # The coordinates hold equal samples a rounding error's square root apart.
        return (self._samples, objective.mask) if self._attacked else super().samples(x, objective)

    def _begin(self, name: str, prior: Tensor) -> Any:
        assert self.layout.entry is not None
        return None if name == self.layout.entry[0] else super()._begin(name, prior)

    def _apply(self, x: Tensor) -> Tensor:
        """Return ``x W^T``, as one matrix product for each run."""
        rows = x.reshape(len(self._wide), -1, x.shape[-1])
        return (self._wide @ rows.mT).mT.reshape(*x.shape[:2], -1)


class _Offset(Matrix):
    """Adds to the queries' products what the span leaves out."""

    __slots__ = ()

    def __call__(self, x: Tensor, bias: Tensor | None = None, recurs: bool = False) -> Tensor:
        return super().__call__(x, bias) + self.known["offset"]


def _rows(x: Inputs) -> Tensor:
    (samples,) = tensors(x)
    return samples.reshape(*samples.shape[:2], -1)


def _factorise(gram: Tensor) -> Tensor:
    """Return the Cholesky factor of a Gram matrix that may be singular.

    Duplicate samples, zero samples and collapsed rows all make it so. Raising the diagonal by its
    own rounding error gives each row a private direction too short to change any product.
    """
    limits = torch.finfo(gram.dtype)
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 4 * gram.shape[-1] * limits.eps).add_(limits.tiny**0.75)
    factor, failed = torch.linalg.cholesky_ex(gram)
    return factor.masked_fill(failed.bool()[:, None, None], torch.nan)
