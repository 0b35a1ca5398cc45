"""Damaged and oversized files get a clear error, and cost about what their size suggests."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.io

import robustopt_graph as rg
from robustopt_io import storage

FRAME = pd.DataFrame({"source": range(300), "target": range(1, 301)})


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "xlsx", "parquet", "npz", "mat"])
@pytest.mark.parametrize("damage", ["cut", "overwritten", "foreign"])
def test_a_damaged_container_is_named(tmp_path, suffix, damage):
    path = tmp_path / f"e.{suffix}"
    if suffix == "npz":
        np.savez_compressed(path, edges=FRAME.to_numpy())
    elif suffix == "mat":
        scipy.io.savemat(path, {"edges": FRAME.to_numpy()}, do_compression=True)
    else:
        rg.files.write_table(FRAME, path)
    whole = path.read_bytes()
    half = len(whole) // 2
    forms = {"cut": whole[:half], "overwritten": whole[:half] + b"\xff" * (half - 9) + whole[-9:]}
    path.write_bytes(forms.get(damage, b"source,target\n" * 20))
    with pytest.raises(ValueError, match=f"e.{suffix} is truncated or damaged"):
        rg.read_graph(path)


@pytest.mark.parametrize("line", ["x," * 30_000, "," * 30_000, "1," + "word," * 40_000], ids=len)
def test_a_line_of_very_many_cells_is_refused_without_a_grid_of_that_width(tmp_path, line):
    (tmp_path / "e.csv").write_text(f"1,2\n{line}\n" + "2,3\n" * 5000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"line 2.*cells"):
            rg.read_graph(tmp_path / "e.csv")
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("cell", ["a" + " " * 30_000 + "b", "z" * 200_000, "a b" * 70_000], ids=len)
def test_a_huge_cell_is_read_whole(tmp_path, cell):
    (tmp_path / "y.csv").write_text(f"id,label\n1,{cell}\n{' ' * 30_000}\n{cell},b\n")
    assert rg.read_labels(tmp_path / "y.csv").to_dict() == {"1": cell, cell: "b"}


def test_a_wide_table_keeps_its_numbers_and_gaps(tmp_path):
    x = np.random.default_rng(0).normal(size=(9, 1500))
    pd.DataFrame(x).to_csv(tmp_path / "x.csv")
    np.testing.assert_array_equal(rg.files.read_vectors(tmp_path / "x.csv").matrix, x)
    x[3, 700] = np.nan
    pd.DataFrame(x).to_csv(tmp_path / "x.csv")
    assert rg.read_features(tmp_path / "x.csv", range(9)).names[-1] == "700 is missing"


@pytest.mark.parametrize(
    ("name", "cell", "message"),
    [
        ("out.xlsx", "a\x07b", "control character"),
        ("out.xlsx", "a" * 40_000, "32767 characters"),
        ("out.json", "a", "names no format"),
        ("out.xlsx.gz", "a", "names no format"),
    ],
    ids=["control", "long", "json", "gz"],
)
def test_output_that_would_lose_text_is_refused_and_the_old_file_stays(
    tmp_path, name, cell, message
):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=message):
        rg.files.write_table(pd.DataFrame({"node": [cell]}), tmp_path / name)
    assert (tmp_path / name).read_text() == "old"


def test_ids_too_long_for_the_header_are_stored_as_an_array(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_HEADER_BYTES", 1000)
    metadata = {"ids": [f"é{n}" for n in range(1000)]}
    storage.save_arrays(tmp_path / "m", "model", 1, {"x": np.ones(2)}, metadata)
    arrays, found = storage.load_arrays(tmp_path / "m", "model", 1)
    assert (list(arrays), found) == (["x"], metadata)
    assert int.from_bytes((tmp_path / "m").read_bytes()[:8], "little") < 1000
