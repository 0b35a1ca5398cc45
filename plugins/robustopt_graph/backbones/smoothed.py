"""The training-free baseline."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd
from torch import Tensor, nn

from robustopt_graph.backbones.propagated import Encoder, Propagated
from robustopt_graph.graph import Graph, Matrix
from robustopt_graph.propagation import Step, hops
from robustopt_graph.prototypes import Prototypes
from robustopt_graph.reduction import Reduction

_WIDTH = 32


class Smoothed(Propagated):
    """A `Reduction` to 32, the mean of the centred hops, and the nearest class mean by cosine.

    Attributes:
        hops: The last hop; 0 uses the features alone.
        tfidf: Give sparse features plain TF-IDF instead. `Reduction` centres a row before it
            scales it, which keeps a text's length as a direction; that helps some tasks and
            harms others, so the baseline of `evaluate` tries both.
    """

    hops: NonNegativeInt = 16
    tfidf: bool = False

    def floats(self, graph: Graph) -> int:
        return 6 * _WIDTH * len(graph)

    def encoder(self, graph: Graph, x: Matrix, step: Step) -> Encoder:
        reduce = _tfidf(x) if self.tfidf and sp.issparse(x) else Reduction.fit(x, _WIDTH)

        def encode(x: Tensor, step: Step) -> Tensor:
            total: Tensor | int = 0
            for hop in hops(step, reduce(x), self.hops):
                total = total + F.normalize(hop - hop.mean(0))
            assert isinstance(total, Tensor)
            return F.normalize(total - total.mean(0))

        return encode

    def build(self, inputs: Tensor, outputs: int) -> Prototypes:
        return Prototypes(nn.Identity(), inputs.shape[1], outputs, trimmed=False)


def _tfidf(x: sp.csr_array) -> Callable[[Tensor], Tensor]:
    """Return TF-IDF at unit length and then an SVD, as a function that attacks differentiate."""
    used = np.bincount(x.indices, minlength=x.shape[1])
    typical = np.bincount(x.indices, abs(x.data), x.shape[1]) / used.clip(1)
    idf = (1 + np.log((1 + x.shape[0]) / (1 + used))) / np.where(typical > 0, typical, np.inf)
    weighted = normalize(sp.csr_array(x * idf.astype(np.float32)))
    directions = randomized_svd(weighted, min(_WIDTH, *x.shape), n_iter=3, random_state=0)[2]
    basis, squares = (torch.tensor(v).float() for v in ((directions * idf).T, idf[:, None] ** 2))
    return lambda x: x @ basis * ((x * x) @ squares).clamp_min(1e-20).rsqrt()
