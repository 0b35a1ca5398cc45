"""A self-supervised encoder after SUGRL (Mo et al., 2022), under a linear probe."""

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch_geometric.nn.conv.gcn_conv import gcn_norm


def embed(data, epochs=200, width=128):
    """Pull each node's MLP embedding towards its neighbourhood's, and away from random nodes'."""
    x, nodes = F.normalize(data.x, p=1), data.num_nodes
    x = x.to_sparse_csr() if (x != 0).float().mean() < 0.05 else x
    edges, weights = gcn_norm(data.edge_index, num_nodes=nodes)
    smooth = torch.sparse_coo_tensor(
        edges, weights, (nodes, nodes), check_invariants=True
    ).coalesce()
    source, target = smooth.indices()
    degree = source.bincount()
    weight = nn.init.xavier_uniform_(torch.empty(x.shape[1], width)).requires_grad_()
    adam = torch.optim.Adam([weight], 0.005, weight_decay=1e-4)
    for _ in range(epochs):
        anchor = x @ weight
        sampled = target[degree.cumsum(0) - degree + (torch.rand(5, nodes) * degree).long()]
        structural, near = (
            F.pairwise_distance(anchor, positive)
            for positive in (smooth @ anchor, F.embedding_bag(sampled.T, anchor))
        )
        far = F.pairwise_distance(anchor, anchor[torch.randperm(nodes)])
        triplets = (structural - far + 0.8).relu() + (near - far + 0.8).relu()
        upper_bound = (far - structural.detach() - 1.0).relu()
        adam.zero_grad()
        (10 * triplets + upper_bound).mean().backward()
        adam.step()
    z = smooth @ (smooth @ (x @ weight.detach()))
    return F.normalize(z - z.mean(0))


def probe_accuracy(z, tasks):
    """Return each task's accuracy under logistic regression on its support set."""
    return [
        100 * LogisticRegression().fit(z[nodes], y).score(z[queries], answers)
        for nodes, y, queries, answers in tasks
    ]
