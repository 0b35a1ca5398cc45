import pytest
import torch
import torch.nn.functional as F
from torch_geometric.nn import SGConv

import robustopt_graph as graph


def test_sgc_propagates_as_torch_geometric_does():
    data = graph.load_dataset("digits")
    layer = SGConv(64, 64, K=3, bias=False)
    layer.lin.weight.data = torch.eye(64)
    expected = layer(F.normalize(data.x, p=1), data.edge_index)
    torch.testing.assert_close(graph.SGC(hops=3, normalize="rows").prepare(data), expected)


def test_nan_features_name_their_node():
    data = graph.load_dataset("digits")
    data.x[7, 3] = torch.nan
    with pytest.raises(ValueError, match="node 7"):
        graph.SGC().prepare(data)
