"""Files that could pass for something else."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import robustopt_graph as graph
import robustopt_tail as tail

X = np.random.default_rng(0).normal(size=(12, 3)).round(2)


@pytest.fixture
def ring(file):
    return file("source,target\n" + "".join(f"{n},{(n + 1) % 12}\n" for n in range(12)), "ring.csv")


@pytest.mark.parametrize("form", ["[{}, {}, {}]", "{} {} {}", "({};{};{})", "{},{},{}"])
def test_a_vector_in_one_cell_is_numbers(ring, file, form):
    cells = pd.Series([form.format(*row) for row in X], name="v").to_csv(index_label="node")
    np.testing.assert_allclose(graph.read_graph(ring, file(cells)).features, X, atol=1e-6)


def test_a_short_vector_is_refused(ring, file):
    with pytest.raises(ValueError, match=r"line 3.*shorter"):
        graph.read_graph(ring, file('node,v\n0,"[0.1, 2, 3]"\n1,"[0.5, 2]"\n'))


def test_tables_without_ids_count_their_lines(ring, file):
    rows = pd.DataFrame(X).to_csv(header=False, index=False)
    data = graph.read_graph(ring, file(rows), file("5\n5\n7\n" * 4, "y.csv"))
    np.testing.assert_allclose(data.features, X, atol=1e-6)
    assert data.labels.tolist() == ["5", "5", "7"] * 4


def test_a_coordinate_is_no_label(ring, file):
    with pytest.raises(ValueError, match="--label-columns"):
        graph.read_graph(ring, labels=file("node,x,y,ward\n0,1.5,2.5,a\n1,0.5,3.5,b\n"))


@pytest.mark.parametrize("mark", [",", " "])
def test_only_a_bare_na_among_quoted_text_is_missing(ring, file, mark):
    rows = '"node","land"\n0,"NA"\n1,NA\n2,"ZA"\n'.replace(",", mark)
    assert graph.read_graph(ring, labels=file(rows)).labels[:3].tolist() == ["NA", None, "ZA"]


def test_long_integers_keep_their_digits_beside_a_gap(ring, tmp_path):
    labels = pd.array([2**62 + 1, None, 2**62 + 2], "Int64")
    pd.DataFrame({"node": range(3), "label": labels}).to_parquet(tmp_path / "y.parquet")
    assert len(graph.read_graph(ring, labels=tmp_path / "y.parquet").classes) == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("e.csv", "user,weight\na,1.5\nb,2\n", "one column of nodes"),
        ("e.csv", "from,to\na,b\n# 2 fan,a\nb,c\n", "line 3.*a row or a comment"),
        ("e.txt", "0 1\n7 8\n8 9\n", "a header or data"),
        ("e.lgl", "# a\nb 2\n# b\nc 1\n", "LGL"),
        ("e.tsv", "user_id:token\titem_id:token\n1\t2\n2\t3\n", "--node-kinds two"),
    ],
)
def test_edges_in_doubt_are_refused(file, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        graph.read_graph(file(content, name))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia"])
def test_every_sparse_format_is_read(tmp_path, form):
    sp.save_npz(tmp_path / "a.npz", sp.eye_array(6, k=1, format=form))
    assert graph.read_graph(tmp_path / "a.npz").degree.tolist() == [1, 2, 2, 2, 2, 1]


def test_text_without_spaces_has_words(ring, file):
    rows = "".join(
        f"{n},{'图神经网络' if n % 2 else '今天天气好'}{chr(0x4E00 + n)}\n" for n in range(12)
    )
    names = graph.read_graph(ring, file("node,title\n" + rows)).feature_names
    assert names.str.contains("网络").sum() == names.str.contains("天气").sum() == 1


@given(
    st.lists(st.text("ab#7_é", min_size=1, max_size=4), min_size=2, max_size=8, unique=True),
    st.sampled_from(["csv", "tsv", "parquet", "npz", "txt"]),
)
def test_written_embeddings_read_back(tmp_path_factory, ids, form):
    path = tmp_path_factory.mktemp("vectors") / f"v.{form}"
    tail.write_embeddings(graph.Vectors(pd.Index(ids), X[: len(ids)].astype("f")), path)
    found = tail.read_embeddings(path)
    assert found.ids.tolist() == ids
    np.testing.assert_allclose(found.matrix, X[: len(ids)], atol=1e-6)


def test_a_model_with_a_zeroed_stretch_is_refused(make_graph, tmp_path):
    graph.fit(make_graph(classes=2), {}).save(path := tmp_path / "model.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-20_000] + bytes(1000) + content[-19_000:])
    with pytest.raises(ValueError, match="checksum"):
        graph.load(path)


def test_a_typeset_minus_is_a_sign(file):
    data = graph.read_graph(file("from,to,sign\na,b,1\nb,c,\N{MINUS SIGN}1\n"))
    assert data.arcs[1, 2] == -1
