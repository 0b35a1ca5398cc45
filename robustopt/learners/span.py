"""The span learner: adapt a wide first layer in the few directions that it can move in.

A gradient step adds multiples of the support samples to the rows of the first weight ``W``, and an
ℓ2 gradient attack adds multiples of those rows to the samples. So nothing leaves the span of ``W``
and the support set, and a stacked learner can run in orthonormal coordinates of that span.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import solve_triangular, vector_norm

from robustopt.learners.chain import Linear
from robustopt.learners.stacked import StackedLearner


class Span:
    """Coordinates for each task's span. The basis is a constant to the meta-gradient.

    With the spanning rows ``B`` and the Cholesky factor ``L`` of ``B B^T``, the orthonormal basis
    is ``L^-1 B``. It is never formed: every coordinate comes from products with ``B``.

    Args:
        weights: The first layer's weight in each run, ``[hidden, features]``.
        support: ``[tasks, samples, features]``.
        attacked: Whether samples will be shifted. If not, the support set alone spans enough.

    Attributes:
        support: The support samples in coordinates, ``[tasks, samples, width]``.
        weight: The first layer's weight in coordinates, ``[tasks, width, hidden]``.
    """

    def __init__(self, weights: Sequence[Tensor], support: Tensor, attacked: bool) -> None:
        self._wide = weights[0][None] if len(weights) == 1 else torch.stack(list(weights))
        self._samples = support
        self._attacked = attacked
        products = self._apply(support)
        gram = support @ support.mT
        if attacked:
            rows = self._wide.detach() @ self._wide.mT
            rows = rows.repeat_interleave(len(support) // len(weights), dim=0)
            gram = torch.cat([products.detach(), gram], dim=2)
            products = torch.cat([rows, products], dim=1)
            gram = torch.cat([products.detach().mT, gram], dim=1)
        self._factor = _factorise(gram)
        self.support = self._factor[:, -support.shape[1] :].contiguous()
        self.weight = solve_triangular(self._factor, products, upper=False).contiguous()

    def admit(self, learner: StackedLearner, query: Tensor, keep_length: bool) -> Tensor:
        """Return the queries in coordinates, and tell the learner what the span leaves out.

        The first layer gives ``query W^T + coordinates (adapted - weight)``.

        Args:
            learner: The adapted learner.
            query: ``[tasks, samples, features]``.
            keep_length: Add one coordinate, which the model ignores, for the length outside the
                span. An adversary then measures each query as it would at full width.
        """
        outputs = self._apply(query)
        products = self._samples @ query.mT
        if self._attacked:
            products = torch.cat([outputs.detach().mT, products], dim=1)
        inside = solve_triangular(self._factor, products, upper=False).mT
        learner.offset = torch.baddbmm(outputs, inside, self.weight, alpha=-1)
        if not keep_length:
            return inside
        first = learner.chain.layers[0]
        assert isinstance(first, Linear)
        learner.tensors[first.weight] = F.pad(learner.tensors[first.weight], (0, 0, 0, 1))
        outside = vector_norm(query, dim=-1).square() - inside.square().sum(-1)
        return torch.cat([inside, outside.clamp_min(0).sqrt()[..., None]], dim=-1)

    def _apply(self, x: Tensor) -> Tensor:
        """Return ``x W^T``, as one matrix product for each run."""
        rows = x.reshape(len(self._wide), -1, x.shape[-1])
        return (self._wide @ rows.mT).mT.reshape(*x.shape[:2], -1)


def _factorise(gram: Tensor) -> Tensor:
    """Return the Cholesky factor of a Gram matrix that may be singular.

    Duplicate samples, zero samples and collapsed rows all make it so. Raising the diagonal by its
    own rounding error gives each row a private direction too short to change any product.
    """
    limits = torch.finfo(gram.dtype)
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 4 * gram.shape[-1] * limits.eps).add_(limits.tiny**0.75)
    factor, failed = torch.linalg.cholesky_ex(gram)
    return factor.masked_fill(failed.bool()[:, None, None], torch.nan)
