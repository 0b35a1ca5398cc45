import importlib
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import robustopt as ro

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def _missing(reason):
    """Skip, except in the project's CI, where every test must run."""
    (pytest.fail if os.environ.get("ROBUSTOPT_REQUIRE_ALL") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def _seed():
    with ro.seeded(0):
        yield


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def _optional(name):
    @pytest.fixture(scope="session")
    def package():
        try:
            return importlib.import_module(name)
        except ImportError:
            _missing(f"{name} is not installed; see docs/install.md")

    return package


l2l, lightning, transformers = map(_optional, ("learn2learn", "lightning", "transformers"))
accelerate, peft, rdkit = map(_optional, ("accelerate", "peft", "rdkit"))


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("ROBUSTOPT_DATA"):
        _missing("ROBUSTOPT_DATA names no folder of real data")
    return Path(os.environ["ROBUSTOPT_DATA"])


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parent.parent


def planted(classes=6, size=60, width=24, signal=1.0, seed=0):
    """Return a graph in which both the links and the features hint at the class."""
    from torch_geometric.data import Data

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
