"""The training-free baseline."""

import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from robustopt_graph.backbones.propagated import Encoder, Propagated
from robustopt_graph.classical import classical
from robustopt_graph.propagation import Step, hops
from robustopt_graph.prototypes import Prototypes
from robustopt_graph.reduction import Reduction
from robustopt_io import Graph, Matrix

_WIDTH = 32


class Smoothed(Propagated):
    """TF-IDF, an SVD to 32, the mean of the centred hops, and the nearest class mean by cosine.

    Attributes:
        hops: The last hop; 0 uses the features alone.
        tfidf: If false, weigh features by an undefended `Reduction`. That keeps a text's length as
            a direction, which helps some tasks and harms others, so `evaluate` tries both.
    """

    hops: NonNegativeInt = 16
    # Stored runs are matched by the repr, and their check of the data covers this setting.
    tfidf: bool = Field(True, repr=False)

    def floats(self, graph: Graph) -> int:
        return 6 * _WIDTH * len(graph)

    def encoder(self, graph: Graph, x: Matrix, step: Step) -> Encoder:
        reduce = (classical if self.tfidf else Reduction.fit)(x, _WIDTH)

        def encode(x: Tensor, step: Step) -> Tensor:
            total: Tensor | int = 0
            for hop in hops(step, reduce(x), self.hops):
                total = total + F.normalize(hop - hop.mean(0))
            assert isinstance(total, Tensor)
            return F.normalize(total - total.mean(0))

        return encode

    def build(self, inputs: Tensor, outputs: int) -> Prototypes:
        return Prototypes(nn.Identity(), inputs.shape[1], outputs, trimmed=False)
