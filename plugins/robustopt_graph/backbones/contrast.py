"""A linear encoder of the features, trained on tasks that the graph itself supplies."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustopt_graph.backbones.agreement import WIDTH
from robustopt_graph.propagation import as_tensor
from robustopt_graph.reduction import Reduction
from robustopt_io import Graph, Matrix

_WAYS, _NEIGHBOURS, _STEPS, _RATE = 384, 3, 60, 0.035


@torch.inference_mode(False)
@torch.enable_grad()
def contrast(graph: Graph, x: Matrix, reduce: Reduction) -> Callable[[Tensor], Tensor]:
    """Return an encoder that tells a node's neighbourhood from those of other nodes.

    A task's classes are random nodes. The example of each is the mean of that node and three of
    its neighbours, and the query is the node. Each other class should lie 0.8 to 1 farther from
    a query than its own. The upper bound, from SUGRL (Mo et al., 2022), keeps one sharp division
    of the graph, such as by language, from drowning the others.
    """
    rng, links, linked = np.random.default_rng(0), graph.adjacency, np.flatnonzero(graph.degree)
    weights = torch.empty(x.shape[1], WIDTH, dtype=torch.float32, requires_grad=True)
    nn.init.xavier_uniform_(weights, generator=torch.Generator().manual_seed(0))
    adam = torch.optim.Adam([weights], _RATE, fused=True)
    for _ in range(_STEPS if len(linked) else 0):
        roots = rng.choice(linked, min(_WAYS, len(linked)), replace=False)
        places = rng.integers(graph.degree[roots], size=(_NEIGHBOURS, len(roots)))
        nodes = np.vstack([roots, links.indices[links.indptr[roots] + places]])
        z = reduce.averaged(as_tensor(x[nodes.ravel()]), weights).unflatten(0, nodes.shape)
        distances = torch.cdist(z[0], z.mean(0))
        own = distances.diagonal()[:, None]
        loss = F.relu(own + 0.8 - distances) + 0.2 * F.relu(distances - own.detach() - 1)
        adam.zero_grad()
        loss.mean().backward(inputs=[weights])
        adam.step()
    return partial(reduce.averaged, vectors=weights.detach())
