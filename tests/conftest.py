import importlib
import os
from pathlib import Path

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
