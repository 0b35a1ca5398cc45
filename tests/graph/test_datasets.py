import io
from pathlib import Path

import pytest

import robustopt_graph as graph
from robustopt_graph import datasets


@pytest.mark.parametrize(
    ("name", "sizes"), [("cora", (2708, 5278, 1433, 7)), ("citeseer", (3327, 4552, 3703, 6))]
)
def test_named_graphs_have_their_published_sizes(data_folder, name, sizes):
    data = graph.load_dataset(name)
    assert (data.num_nodes, data.num_edges // 2, data.x.shape[1], data.y.max() + 1) == sizes
    assert (data.y < 0).sum() == {"cora": 0, "citeseer": 15}[name]


def test_without_a_folder_or_a_network_the_error_says_what_to_do(monkeypatch, tmp_path):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.delenv("ROBUSTOPT_DATA", raising=False)
    monkeypatch.setattr(datasets.platformdirs, "user_cache_dir", lambda _: str(tmp_path))
    monkeypatch.setattr(datasets.urllib.request, "urlopen", offline)
    with pytest.raises(FileNotFoundError, match=r"no route.*Set ROBUSTOPT_DATA"):
        graph.load_dataset("cora")


def test_an_interrupted_download_is_started_afresh(monkeypatch, tmp_path):
    class Remote(list):
        url, is_cut = "https://example.invalid/", True

        def __init__(self, root, name):
            raw = Path(root, name, "raw")
            if not raw.exists():
                raw.parent.mkdir(parents=True)
                raw.write_text("half" if Remote.is_cut else "whole")
                if Remote.is_cut:
                    raise KeyboardInterrupt
            Path(root, name, "processed").mkdir(exist_ok=True)
            Path(root, name, "processed/data.pt").touch()
            self.append(raw.read_text())

    monkeypatch.setattr(datasets.urllib.request, "urlopen", lambda *_, **__: io.BytesIO())
    with pytest.raises(KeyboardInterrupt):
        datasets._download(Remote, "Name", tmp_path / "name")
    Remote.is_cut = False
    assert datasets._download(Remote, "Name", tmp_path / "name") == "whole"
