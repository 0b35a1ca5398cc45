"""Named graphs, from the folder that ``ROBUSTOPT_DATA`` names or from the user's cache."""

import shutil
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs
import scipy.sparse as sp
import torch
from torch_geometric import datasets, io
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

import robustopt as ro
from robustopt_io import data_path, read_graph


class _Named(NamedTuple):
    """Where a graph lies in the data folder, how to read it, and who can download it."""

    place: str
    read: Callable[[Path], Data]
    download: tuple[type, str] | None = None


def _planetoid(name: str) -> _Named:
    def read(folder: Path) -> Data:
        return io.read_planetoid_data(str(folder), name)

    return _Named(f"planetoid/{name}/raw", read, (datasets.Planetoid, name))


def _npz(path: Path) -> Data:
    return io.read_npz(str(path))


def _files(*names: str) -> Callable[[Path], Data]:
    """Read the edges, the features and the labels from these files of a folder."""

    def read(folder: Path) -> Data:
        graph = read_graph(*(folder / name for name in names))
        x = sp.csr_array(graph.features).toarray()
        return Data(x=torch.tensor(x), edge_index=graph.edge_index, y=torch.tensor(graph.y))

    return read


NAMED = {
    "cora": _planetoid("Cora"),
    "citeseer": _planetoid("CiteSeer"),
    "coauthor-cs": _Named("coauthor/CS/raw/ms_academic_cs.npz", _npz, (datasets.Coauthor, "CS")),
    "computers": _Named(
        "amazon/Computers/raw/amazon_electronics_computers.npz",
        _npz,
        (datasets.Amazon, "Computers"),
    ),
    "blogcatalog": _Named("blogcatalog-attributed/blogcatalog.npz", _npz),
    "actor": _Named("actor", _files(*["actor.npz"] * 3)),
    "facebook": _Named(
        "facebook-pages", _files("facebook_edges.csv", "facebook.json", "facebook_target.csv")
    ),
}


def load_dataset(name: str) -> Data:
    """Return a named graph as ``Data(x, edge_index, y)``.

    It is read from the folder in ``ROBUSTOPT_DATA``, which is never written to. Otherwise
    torch-geometric downloads it to the user's cache.
    """
    if name == "digits":
        return digits()
    if name not in NAMED:
        raise ValueError(f"No dataset is named {name!r}. {ro.hint(name, [*NAMED, 'digits'])}")
    place, read, download = NAMED[name]
    try:
        path = data_path(place)
    except FileNotFoundError as missing:
        remedy = f"{missing} The dataset `digits` needs neither a folder nor a network."
        if download is None:
            raise FileNotFoundError(f"{name} has no download. {remedy}") from None
        try:
            data = _download(*download, Path(platformdirs.user_cache_dir("robustopt"), name))
        except Exception as error:
            raise FileNotFoundError(f"{name} could not be downloaded ({error}). {remedy}") from None
    else:
        data = read(path)
    if download is not None and download[0] is datasets.Planetoid:
        # torch-geometric fills the gaps among the test nodes with rows of zeros, in class 0.
        data.y = data.y.where(data.x.any(1), -1)
    return Data(x=data.x, edge_index=data.edge_index, y=data.y)


def digits(neighbours: int = 10) -> Data:
    """Return scikit-learn's 1,797 digits, each linked to its nearest neighbours."""
    from sklearn.datasets import load_digits
    from sklearn.neighbors import kneighbors_graph

    pixels, labels = load_digits(return_X_y=True)
    edges = np.stack(kneighbors_graph(pixels, neighbours).nonzero())
    return Data(
        x=torch.tensor(pixels, dtype=torch.float32),
        edge_index=to_undirected(torch.tensor(edges, dtype=torch.long)),
        y=torch.tensor(labels, dtype=torch.long),
    )


def _download(dataset: Any, name: str, cache: Path) -> Data:
    if not any(cache.glob("*/processed/data.pt")):
        # torch-geometric's own download waits minutes for a host that does not answer.
        host = urllib.parse.urljoin(dataset.url, "/")
        urllib.request.urlopen(urllib.request.Request(host, method="HEAD"), timeout=5).close()
        # It would also take half a file for a whole one ever after.
        cache.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache.parent, prefix=".partial-") as folder:
            dataset(str(draft := Path(folder, "data")), name)
            shutil.rmtree(cache, ignore_errors=True)
            draft.rename(cache)
    return dataset(str(cache), name)[0]
