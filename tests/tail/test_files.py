import numpy as np
import pandas as pd
import pytest
from gensim.models import KeyedVectors
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from robustopt_graph import Vectors
from robustopt_tail import read_embeddings, write_embeddings

IDS = pd.Index(["007", "7", "=1+1", "NA", "é,;", '"q', "#tag", "1e3"])
MATRIX = np.random.default_rng(0).normal(size=(8, 3)).astype("f4")


@pytest.mark.parametrize("suffix", ["txt", "bin", "bin.gz", "npz", "csv", "tsv.gz", "parquet"])
@given(matrix=arrays("f4", (8, 3), elements=st.floats(-(2.0**100), 2.0**100, width=32)))
def test_ids_order_and_every_bit_survive_a_file(tmp_path_factory, suffix, matrix):
    path = tmp_path_factory.getbasetemp() / f"vectors.{suffix}"
    write_embeddings(Vectors(IDS, matrix), path)
    found = read_embeddings(path)
    assert found.ids.tolist() == IDS.tolist()
    assert found.matrix.astype("f4").tobytes() == matrix.tobytes()


@pytest.mark.parametrize("suffix", ["txt", "csv", "npy", "npz"])
def test_float64_keeps_every_bit(tmp_path, suffix):
    matrix = np.random.default_rng(0).normal(size=(50, 2))
    write_embeddings(Vectors(None, matrix), tmp_path / f"v.{suffix}")
    np.testing.assert_array_equal(read_embeddings(tmp_path / f"v.{suffix}").matrix, matrix)


@pytest.mark.parametrize("suffix", ["txt", "bin"])
def test_gensim_reads_our_files_and_we_read_its(tmp_path, suffix):
    ours, theirs, binary = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}", suffix == "bin"
    write_embeddings(Vectors(IDS, MATRIX), ours)
    loaded = KeyedVectors.load_word2vec_format(ours, binary=binary)
    loaded.save_word2vec_format(theirs, binary=binary)
    found = read_embeddings(theirs)
    assert found.ids.tolist() == loaded.index_to_key == IDS.tolist()
    assert found.matrix.astype("f4").tobytes() == loaded.vectors.tobytes() == MATRIX.tobytes()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf2 2\r\na 1 2 \r\n\r\nb 3 4e0 \r\n",
        "2\t2\na\t1\t2\nb\t3\t4".encode("utf-16"),
        b"a 1 2\nb 3 4\n",
        b"id;x;y\na;1,0;2\nb;3;4\n",
    ],
)
def test_text_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "v.txt").write_bytes(content)
    found = read_embeddings(tmp_path / "v.txt")
    assert (found.ids.tolist(), found.matrix.tolist()) == (["a", "b"], [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.txt", b"2 2\na 1 2\na 3 4\n", "line 3: 'a' is also in line 2"),
        ("v.txt", b"2 2\na 1 2\nb 3\n", "line 3: 'b' has 1 value"),
        ("v.txt", b"2 2\na 1 nan\nb 3 4\n", "line 2: a value of 'a' is NaN"),
        ("v.txt", b"2 2\na 1 2\nb 3 x\n", "line 3: .*'x'"),
        ("v.txt", b"3 2\na 1 2\nb 3 4\n", r"has 2 vector\(s\), and its first line promises 3"),
        ("v.csv", b"a,1,2\nb,3,4\nc,5\n", "line 3"),
        ("v.bin", b"2 1\na \0\0\0\0\nb \0\0", "vector 2: the file is truncated"),
        ("v.bin", b"2 1\na \0\0\0\0a \0\0\0\0", "vector 2: 'a' is also in vector 1"),
        ("v.bin", b"2 2\na 0.1 0.2\nb 0.3 0.4\n", "not word2vec binary"),
        ("v.bin", b"\x80\x04", "does not start with the count"),
    ],
)
def test_a_bad_file_is_named_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_embeddings(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("v.txt", "id 'a b'"), ("v.npy", "holds no ids"), ("v.json", "names no format")],
)
def test_a_format_that_would_lose_ids_is_refused_and_the_old_file_stays(tmp_path, name, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=message):
        write_embeddings(Vectors(pd.Index(["a b", "c"]), MATRIX[:2]), tmp_path / name)
    assert (tmp_path / name).read_text() == "old"


@pytest.mark.parametrize("top", ["", "5 2\n", "# made in May\n"])
def test_any_token_is_an_id_with_or_without_the_first_line(tmp_path, top):
    ids = [",", "#", '"', "%", "café"]
    text = top + "".join(f"{name} {n} 4\n" for n, name in enumerate(ids))
    (tmp_path / "v.txt").write_text(text, "utf-8")
    found = read_embeddings(tmp_path / "v.txt")
    assert (found.ids.tolist(), found.matrix[:, 0].tolist()) == (ids, [0, 1, 2, 3, 4])


@pytest.mark.parametrize("top", [b"2 2\n", b"\n"])
def test_a_cut_id_is_named_and_garbles_no_other(tmp_path, top):
    (tmp_path / "v.vec").write_bytes(top + b"caf\xc3\xa9 1 2\nna\xc3 3 4\n")
    with pytest.raises(ValueError, match="line 3: the text is not UTF-8"):
        read_embeddings(tmp_path / "v.vec")


def test_one_huge_id_does_not_pad_all_the_others(tmp_path):
    ids = pd.Index(["a" * 200_000, *map(str, range(999))])
    with pytest.raises(ValueError, match="pads every id"):
        write_embeddings(Vectors(ids, np.ones((1000, 2))), tmp_path / "v.npz")
