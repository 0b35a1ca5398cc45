import numpy as np
import pytest
import torch
from torch_geometric.data import Data


def planted(classes=6, size=60, width=24, signal=1.0, seed=0):
    """Return a graph in which both the links and the features hint at the class."""
    rng = np.random.default_rng(seed)
    y = np.arange(classes * size) % classes
    source = np.arange(len(y)).repeat(4)
    target = rng.integers(size, size=len(source)) * classes + y[source]
    target = np.where(rng.random(len(source)) < 0.75, target, rng.permutation(target))
    x = signal * rng.normal(size=(classes, width))[y] + 2 * rng.normal(size=(len(y), width))
    edges = torch.tensor(np.stack([source, target]))
    return Data(x=torch.tensor(x).float(), edge_index=edges, y=torch.tensor(y))


@pytest.fixture(scope="session")
def make_graph():
    return planted


@pytest.fixture
def file(tmp_path):
    def write(content, name="file.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
