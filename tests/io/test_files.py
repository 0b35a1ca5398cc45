import csv
import gzip
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import robustopt_graph as rg

EDGES = {("007", "7"), ("7", "NA"), ("007", "Zoë"), ("NA", "Zoë")}
CLEAN = "source,target\n007,7\n7,NA\nZoë,007\nNA,Zoë\n"
BODY = CLEAN.split("\n", 1)[1]


def pairs(graph):
    return {
        tuple(sorted(graph.ids[list(pair)]))
        for pair in zip(*graph.adjacency.nonzero(), strict=True)
    }


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        BODY,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\r\n,,\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        "SOURCE,Target\n" + BODY,
        "payer,payee\n" + BODY,
        "Links, as exported in May, 2026\n\n" + CLEAN,
        "Links,\n,\n" + CLEAN,
        "Links of our graph\n" + CLEAN.replace(",", " "),
        "My links\n" + CLEAN.replace(",", " "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "# Nodes: 4, edges: 4\n#from\tto\n" + BODY.replace(",", "\t") + "#end\n",
        ",a,b\n0,007,7\n1,7,NA\n2,Zoë,007\n3,NA,Zoë\n",
        "id,weight,target,source\n0,1,007,7\n1,1,7,NA\n2,1,Zoë,007\n3,1,NA,Zoë\n",
    ],
)
def test_an_edge_list_reads_the_same_however_it_is_saved(file, content):
    assert pairs(rg.read_graph(file(content))) == EDGES


def test_other_containers_give_the_same_edges(file, tmp_path):
    frame = pd.DataFrame(sorted(EDGES), columns=["from", "to"])
    frame.to_parquet(tmp_path / "e.parquet")
    frame.to_excel(tmp_path / "e.xlsx", index=False)
    np.save(tmp_path / "e.npy", frame.to_numpy(str))
    file(gzip.compress(CLEAN.encode()), "e.csv.gz")
    file("# lists\r\n007 7 Zoë\r\n\r\nNA 7 Zoë\r\n7\r\n", "e.adjlist")
    found = [pairs(rg.read_graph(path)) for path in tmp_path.iterdir()]
    assert found == [EDGES] * 5


@pytest.mark.parametrize("form", [sp.csr_array, sp.csc_array, sp.coo_array])
def test_matrices_keep_isolated_nodes_and_sparse_features(tmp_path, form):
    links, x = form(([1, 1], ([0, 1], [1, 2])), shape=(4, 4)), form(np.arange(12.0).reshape(4, 3))
    sp.save_npz(tmp_path / "x.npz", x)
    scipy.io.savemat(tmp_path / "g.mat", {"Network": links, "group": np.eye(4)[:, :2]})
    graph = rg.read_graph(tmp_path / "g.mat", tmp_path / "x.npz", tmp_path / "g.mat")
    assert graph.degree.tolist() == [1, 2, 1, 0]
    assert (graph.features != x).nnz == 0
    assert graph.y.tolist() == [0, 1, -1, -1]


def test_what_is_dropped_or_unmatched_is_counted(file, caplog):
    labels = file("node,label\n7,a\nNA,b\nghost,b\n", "labels.csv")
    rg.read_graph(file(CLEAN + "7,007\n7,007\n7,7\n"), labels=labels)
    assert "1 duplicate edge(s)" in caplog.text
    assert "1 self-loop" in caplog.text
    assert "1 node(s) are not in the graph" in caplog.text


def test_a_first_edge_of_two_new_names_is_data_if_another_file_knows_them(file):
    labels = file("ann,x\ncy,y\nbo,x\n", "labels.csv")
    graph = rg.read_graph(file("ann,bo\ncy,di\ndi,ed\n"), labels=labels)
    assert ("ann", "bo") in pairs(graph)
    assert (graph.y >= 0).sum() == 3


def test_an_accent_is_one_letter_however_it_is_encoded(file):
    assert pairs(rg.read_graph(file(CLEAN.replace("ë", "e\u0308", 1)))) == EDGES


def test_hashtags_are_ids(file):
    assert ("#a", "#b") in pairs(rg.read_graph(file("#a,#b\n#b,#c\n")))


@pytest.mark.parametrize(
    "content",
    [
        "id,a,b\n7,1.5,2\nNA,0,-3e2\n",
        "7 1.5 2\nNA 0 -300\n",
        "Title;;\nID;A;B\nNA;0;-300\n7;1,5;2\n",
        ",0,1\n7,1.5,2\nNA,0,-300\n",
        "a,node,b\n1.5,7,2\n0,NA,-300\n",
    ],
)
def test_features_follow_their_ids(file, content):
    graph = rg.read_graph(file(CLEAN), file(content, "x.csv"))
    rows = graph.features[graph.locate(["7", "NA", "007"])]
    assert rows.tolist() == [[1.5, 2], [0, -300], [0, 0]]


def test_json_feature_ids_stay_sparse(file):
    x = file(json.dumps({"7": [10**12, 3], "NA": [3], "007": []}), "x.json")
    graph = rg.read_graph(file(CLEAN), x)
    assert graph.features[graph.locate(["7", "NA"])].toarray().tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("role", "content", "message"),
    [
        ("edges", "a,b\n1,2\n\n3\n4,5\n", "line 4: the node is missing"),
        ("edges", "1,2\n3,4,5\n4,5\n5,6\n", "line 2: it has 3"),
        ("edges", "1\n3,4\n4,5\n5,6\n", "line 1: it has 1"),
        ("edges", "1,2\n" * 300 + "1,2,3,4\n", "line 301"),
        ("edges", "source,target\n", "no edges"),
        ("edges", "\n", "empty"),
        ("edges", b"\x93NUMPY\x01\x00\x00", "not text"),
        (
            "labels",
            "node,label\n7,a\nNA,b\n7,b\n",
            "line 4: '7' is labelled 'b', but 'a' in line 2",
        ),
        ("labels", "node,label\n7,ok\nNA,OK\n", "line 3.*letter case"),
        ("labels", "node,label\n70,a\n80,b\n", "only 0 of its 2 ids"),
        ("labels", "node,age,city\n7,1,a\n", "--label-columns"),
        ("features", "id,a\n7,1e99\nNA,1\n", "line 2"),
        ("features", "id,a\n7,1\n7,2\n", "line 3: '7' is also in line 2"),
        ("features", "id;a\n7;1,234\nNA;2\n", "decimals or thousands"),
        ("features", "id;a;b\n7;1.200;0,5\nNA;2;1\n", "line 2.*may mark thousands"),
    ],
)
def test_bad_input_is_refused_with_its_place(file, role, content, message):
    files = {"edges": file(CLEAN), role: file(content, "bad.csv")}
    with pytest.raises(ValueError, match=f"(?s)bad.csv.*{message}"):
        rg.read_graph(**files)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,a\n7,1\nNA,nan\n", "line 3: in column 'a', 'nan' is not a finite"),
        ("id,a,b\n7,1,2\nNA,1\n007,1,2\n", "line 3.*missing"),
        ("id,a,note\n7,1,new\nNA,2,old\n", "'note'.*--embedding-columns"),
    ],
)
def test_vectors_are_numbers_without_gaps(file, content, message):
    with pytest.raises(ValueError, match=message):
        rg.files.read_vectors(file(content))


def test_pickled_arrays_are_not_loaded(file, tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="pickled"):
        rg.read_graph(file(CLEAN), tmp_path / "x.npy")


def test_facebook_reads_as_it_is(data_folder):
    names = "facebook_edges.csv", "facebook.json", "facebook_target.csv"
    graph = rg.read_graph(*(data_folder / "facebook-pages" / name for name in names))
    assert (len(graph), graph.adjacency.nnz, graph.features.shape[1]) == (22470, 341646, 4714)
    assert graph.classes[graph.y[graph.locate(["0"])]].tolist() == ["tvshow"]


def test_no_written_cell_is_a_formula(tmp_path):
    frame = pd.DataFrame({"node": ["=1+1", "007", "@me", "-5"], "confidence": 0.5})
    for name in "out.csv", "out.xlsx":
        rg.files.write_table(frame, tmp_path / name)
    with (tmp_path / "out.csv").open() as text:
        assert [row[0] for row in csv.reader(text)][1:] == ["'=1+1", "007", "'@me", "-5"]
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(n, "s") for n in frame.node]


texts = st.text("=+-@'\",;| 0aé#", min_size=1, max_size=4).map(str.strip).filter(bool)


@given(st.dictionaries(texts, texts, min_size=1), st.sampled_from(["csv", "tsv", "parquet"]))
def test_written_labels_read_back_unchanged(tmp_path_factory, labels, kind):
    path = tmp_path_factory.mktemp("round") / f"labels.{kind}"
    rg.files.write_table(pd.DataFrame(labels.items(), columns=["node", "label"]), path)
    assert rg.read_labels(path, multi_label="whole").to_dict() == labels


@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(21, 40)), min_size=1),
    st.sampled_from([",", ";", "\t", " ", "|"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["", "From{0}To{1}", "Report{1}a{0}b{1}", "# note{1}"]),
)
def test_any_dialect_gives_the_edges(tmp_path_factory, edges, mark, end, top):
    path = tmp_path_factory.mktemp("dialect") / "edges.txt"
    path.write_bytes((top.format(mark, end) + end.join(f"{a}{mark}{b}" for a, b in edges)).encode())
    assert pairs(rg.read_graph(path)) == {tuple(sorted(map(str, pair))) for pair in edges}
