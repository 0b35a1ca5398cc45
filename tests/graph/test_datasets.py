import pytest

import robustopt_graph as graph
from robustopt_graph import datasets


@pytest.mark.parametrize(
    ("name", "sizes"), [("cora", (2708, 5278, 1433, 7)), ("citeseer", (3327, 4552, 3703, 6))]
)
def test_named_graphs_have_their_published_sizes(data_folder, name, sizes):
    data = graph.load_dataset(name)
    assert (data.num_nodes, data.num_edges // 2, data.x.shape[1], len(data.y.unique())) == sizes


def test_without_a_folder_or_a_network_the_error_says_what_to_do(monkeypatch, tmp_path):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.delenv("ROBUSTOPT_DATA", raising=False)
    monkeypatch.setattr(datasets.platformdirs, "user_cache_dir", lambda _: str(tmp_path))
    monkeypatch.setattr(datasets.urllib.request, "urlopen", offline)
    with pytest.raises(FileNotFoundError, match=r"no route.*Set ROBUSTOPT_DATA"):
        graph.load_dataset("cora")
