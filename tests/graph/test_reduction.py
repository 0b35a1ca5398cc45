import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F

import robustopt_graph as graph
from robustopt_graph.propagation import as_tensor
from robustopt_graph.reduction import Reduction


def change(before, after):
    """Compare inner products, which do not depend on the signs of the directions."""
    before, after = (x.flatten(1) @ x.flatten(1).T for x in (before, after))
    return (after - before).norm() / before.norm()


def reduce(x):
    return Reduction.fit(x, x.shape[1])(as_tensor(x))


@pytest.mark.parametrize("share", [0.01, 0.45, 1])
@pytest.mark.parametrize("kind", ["words", "half zeros", "measurements"])
def test_faint_noise_on_any_share_of_the_entries_changes_the_views_little(make_graph, kind, share):
    data, rng = make_graph(width=200), torch.Generator().manual_seed(0)
    if kind == "words":
        data.x = F.pad((data.x > 3).float(), (0, 20))  # Some words occur nowhere.
    elif kind == "half zeros":
        data.x = (data.x - data.x.quantile(0.503)).relu()
    clean = graph.HopMix().prepare(data)
    touched = torch.rand(data.x.shape, generator=rng) < share
    noise = F.normalize(touched * torch.randn(data.x.shape, generator=rng))
    data.x += 0.01 * data.x.norm(dim=1, keepdim=True) * noise
    assert change(clean, graph.HopMix().prepare(data)) < 0.05


def test_sparse_storage_gives_what_dense_storage_gives():
    rng = np.random.default_rng(0)
    x = np.float32(rng.geometric(0.3, (200, 40)) * (rng.random((200, 40)) < 0.1))
    assert change(reduce(x), reduce(sp.csr_array(x))) < 1e-4


def test_the_units_and_origins_of_dense_columns_do_not_matter():
    x = np.random.default_rng(0).normal(size=(200, 20))
    other = (x + 5) * np.logspace(-6, 6, 20)
    assert change(reduce(np.float32(x)), reduce(np.float32(other))) < 1e-4


def test_rare_words_get_their_inverse_document_frequency():
    x = np.float32(np.random.default_rng(0).random((5000, 10)) < np.linspace(0.002, 0.02, 10))
    found = Reduction.fit(sp.csr_array(x), 4)
    expected = 1 + np.log(5001 / (1 + x.sum(0)))
    # The unit of a word of frequency p is about 1 - 2p.
    np.testing.assert_allclose(found.scale * found.rarity, expected, rtol=2 * x.mean(0).max())


def test_features_that_never_vary_reduce_to_zero():
    for x in np.ones((5, 3), np.float32), sp.csr_array((5, 3), dtype=np.float32):
        assert not reduce(x).any()
