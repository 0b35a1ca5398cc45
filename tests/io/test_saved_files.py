"""Files as pandas, R, NetworkX, Gephi, Neo4j and MATLAB save them."""

import itertools

import click
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
from click.testing import CliRunner
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import robustopt_graph as rg
from robustopt_io.readers.examples import read_examples

NODES = pd.Index(map(str, range(12)))
LABELS = {"7": "a", "3": "b", "9": "a"}
PAIRS = [(5, 9), (9, 4), (4, 5), (4, 8), (8, 2)]
EDGES = {frozenset(map(str, pair)) for pair in PAIRS}


def pairs(graph):
    ends = zip(*graph.adjacency.nonzero(), strict=True)
    return {frozenset(graph.ids[list(pair)]) for pair in ends}


def save(frame, path, **options):
    writer = {".parquet": frame.to_parquet, ".xlsx": frame.to_excel}.get(path.suffix, frame.to_csv)
    writer(path, **options)
    return path


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
@pytest.mark.parametrize("name", ["user", "node", "account_id"])
def test_row_numbers_are_not_ids(tmp_path, suffix, name):
    frame = pd.DataFrame({name: [7, 3, 9], "label": ["a", "b", "a"]})
    forms = frame, frame.iloc[:, ::-1], frame.set_axis([5, 1, 2]), frame.set_index(name)
    for form in *forms, frame.set_index(name).rename_axis(None):
        path = save(form, tmp_path / f"y.{suffix}")
        assert rg.read_labels(path, known=NODES).to_dict() == LABELS


@pytest.mark.parametrize(
    "content",
    [
        '"","user","label"\n"1",7,"a"\n"2",3,"b"\n"3",9,"a"\n',
        '"user" "label"\n"1" 7 "a"\n"2" 3 "b"\n"3" 9 "a"\n',
        ",Unnamed: 0,user,label\n0,0,7,a\n1,1,3,b\n2,2,9,a\n",
        "name,:LABEL,personId:ID(Person)\nAnn,a,7\nBo,b,3\nCy,a,9\n",
        "id,class,new_id\n700,a,7\n300,b,3\n900,a,9\n",
        "team,who\na,7\nb,3\na,9\n",
        "a,7\nb,3\na,9\n",
        "0,1\n7,a\n3,b\n9,a\n",
        "node,label\n7.0,a\n3.0,b\n9.0,a\n",
        "node,label\n\uff17,a\n3,b\n9,a\n",
        "```csv\nnode,label\n7,a\n3,b\n9,a\n```\n",
        "| node | label |\n|---:|:---|\n| 7 | a |\n| 3 | b |\n| 9 | a |\n",
    ],
)
def test_labels_find_their_nodes(file, content):
    assert rg.read_labels(file(content), known=NODES).to_dict() == LABELS


@pytest.mark.parametrize(
    "content",
    [
        ",who,label\n0,7,a\n1,3,b\n2,9,a\n",
        "id,user_id,label\n1,7,a\n2,3,b\n3,9,a\n",
        "Id,Label,modularity_class\n7,7,0\n3,3,1\n9,9,0\n",
    ],
)
def test_two_columns_that_could_serve_need_a_choice(file, content):
    with pytest.raises(ValueError, match="--label-columns"):
        rg.read_labels(file(content), known=NODES)


def test_features_and_examples_leave_out_row_numbers(tmp_path):
    frame = pd.DataFrame({"age": [30, 40, 50, 60], "user": [7, 3, 9, 1]}).reset_index()
    path = save(frame, tmp_path / "x.csv")
    found = rg.read_features(path, NODES)
    assert (found.ids.tolist(), found.matrix.tolist()) == (list("1379"), [[60], [40], [30], [50]])
    assert read_examples(path, None, NODES).tolist() == list("7391")


@pytest.mark.parametrize("top", ["My seeds\n\n", "Seeds, May 2024\nnode\n", "seeds\n", "```\n"])
def test_a_title_is_no_example(file, top):
    assert read_examples(file(top + "7\n3\n", "e.txt"), None, NODES).tolist() == ["7", "3"]


@pytest.mark.parametrize(
    "header",
    [
        "Source,Target,Type,Id",
        ":START_ID(Person),:END_ID(Person),:TYPE,since",
        "_start,_end,_type,_id",
        "user_id,friend_id,note,n",
        "u,v,type,timestamp",
    ],
)
def test_the_ends_are_found_in_any_order(tmp_path, header):
    rows = [(*pair, "knows", 100 + n) for n, pair in enumerate(PAIRS)]
    frame = pd.DataFrame(rows, columns=header.split(","))
    for order in list(itertools.permutations(frame))[::5]:
        assert pairs(rg.read_graph(save(frame[list(order)], tmp_path / "e.csv"))) == EDGES


def test_two_kinds_are_found_after_other_columns(file):
    path = file("timestamp,rating,movieId,userId\n99,4,7,7\n98,5,8,7\n")
    assert rg.read_graph(path, node_kinds="two").ids.tolist() == ["user:7", "movie:7", "movie:8"]


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_networkx_edge_lists_keep_their_weights(tmp_path, delimiter):
    graph, path = nx.Graph(PAIRS), tmp_path / "g.edgelist"
    graph.edges[5, 9].update(weight=np.float64(6), kind="bus, {night}")
    nx.write_edgelist(graph, path, delimiter=delimiter)
    found = rg.read_graph(path)
    assert pairs(found) == EDGES
    assert found.weights[tuple(found.locate(["5", "9"]))] == 3


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (nx.write_adjlist, "g.adjlist"),
        (nx.write_edgelist, "g.txt.gz"),
        (nx.write_weighted_edgelist, "g.txt"),
        (lambda g, p: np.savetxt(p, g.edges), "g.txt"),
        (lambda g, p: np.save(p, np.array(g.edges, float)), "g.npy"),
        (lambda g, p: scipy.io.savemat(p, {"edges": np.array(g.edges, float)}), "g.mat"),
        (lambda g, p: scipy.io.savemat(p, {"e": np.array(g.edges, str).astype(object)}), "g.mat"),
        (lambda g, p: nx.to_pandas_edgelist(g).astype({"target": float}).to_csv(p), "g.csv"),
        (lambda g, p: pd.DataFrame(list(g.edges)).to_csv(p), "g.csv"),
    ],
)
def test_other_writers_give_the_same_edges(tmp_path, write, name):
    write(nx.Graph(PAIRS), tmp_path / name)
    assert pairs(rg.read_graph(tmp_path / name)) == EDGES


@pytest.mark.parametrize(
    "write",
    [
        nx.write_adjlist,
        nx.write_multiline_adjlist,
        nx.write_gml,
        nx.write_graphml,
        nx.write_gexf,
        nx.write_pajek,
        nx.write_graph6,
        nx.write_sparse6,
        lambda g, p: p.write_text(str(nx.to_dict_of_lists(g)).replace("{", '{"a": 1, ')),
        lambda g, p: nx.write_edgelist(nx.grid_2d_graph(3, 3), p),
        lambda g, p: nx.write_edgelist(nx.grid_2d_graph(3, 3), p, data=False),
        lambda g, p: nx.to_pandas_adjacency(g).to_csv(p),
        lambda g, p: np.savetxt(p, nx.to_numpy_array(g)),
    ],
)
def test_a_format_that_is_not_read_is_refused(tmp_path, write):
    write(nx.karate_club_graph(), tmp_path / "g.txt")
    with pytest.raises(ValueError, match=r"g\.txt"):
        rg.read_graph(tmp_path / "g.txt")


@pytest.mark.parametrize("content", ["0,1\n5,9\n9,0\n1,5\n", "ann,bob\ncy,di\ndi,ed\ned,cy\n"])
def test_a_first_row_that_may_be_an_edge_needs_a_choice(file, content):
    with pytest.raises(ValueError, match=r"line 1.*--header file\.csv=no"):
        rg.read_graph(path := file(content))
    found = [rg.read_graph(rg.table_file(path, header=header)) for header in (True, False)]
    assert [len(pairs(graph)) for graph in found] == [3, 4]


def test_pandas_column_numbers_above_names_are_a_header(file):
    assert rg.read_graph(file("0,1\nann,bob\nbob,cy\n")).ids.tolist() == ["cy", "ann", "bob"]


@pytest.mark.parametrize(
    ("top", "end", "message"),
    [
        ("from,to\n(no.),(no.)\n", "", "line 2.*--header file.csv=2"),
        ("from,to\n", "Total,28\n", "line 7.*totals"),
        ("from,to\n", "1.23457E+11,5\n", "line 7.*rounded"),
    ],
)
def test_units_totals_and_rounded_ids_are_no_nodes(file, top, end, message):
    path = file(top + "".join(f"{a},{b}\n" for a, b in PAIRS) + end)
    with pytest.raises(ValueError, match=message):
        rg.read_graph(path)
    assert end or pairs(rg.read_graph(rg.table_file(path, header=2))) == EDGES


def test_the_options_reach_the_files_that_they_name(file):
    @click.command()
    @rg.options.edge_options
    @click.option("--labels", type=click.Path(exists=True, path_type=type(file("").parent)))
    def show(**options):
        click.echo(rg.read_graph(**options).labels.tolist())

    files = ["--edges", file("a,b:c\nd:e\n", "e.txt"), "--labels", file("q=r\nc=x\nd=y\n")]
    layout = "--header edges=no --header yes --separator e.txt=: --separator labels=="
    assert CliRunner().invoke(show, [*files, *layout.split()]).output == "['x', 'y', None, None]\n"
    assert "input files" in CliRunner().invoke(show, [*files, "--header", "egdes=no"]).output


def test_decimals_that_are_names_stay_apart(file):
    graph = rg.read_graph(file("1.0,1.1\n1.1,1.10\n"), labels=file("id,label\n1.0,a\n", "y.csv"))
    assert dict(zip(graph.ids, graph.labels, strict=True)) == {
        "1.0": "a",
        "1.1": None,
        "1.10": None,
    }


def test_accents_are_composed_in_every_container(file, tmp_path):
    frame = pd.DataFrame({"id": ["e\u0301", "b"], "x": [1, 2]})
    np.savez(tmp_path / "x.npz", ids=frame.id.to_numpy(str), x=[[1], [2]])
    paths = [save(frame, tmp_path / f"x.{suffix}") for suffix in ("csv", "parquet", "xlsx")]
    for path in *paths, tmp_path / "x.npz", file('{"e\\u0301": [1], "b": [2]}', "x.json"):
        assert rg.read_features(path, ["é", "b"]).ids.tolist() == ["b", "é"]


def test_minus_one_is_no_class_unless_the_user_says_so(file):
    labels = rg.read_labels(file("id,label\n1,0\n2,-1\n3,2.0\n4,2\n5,NA\n"))
    assert labels.dropna().to_dict() == {"1": "0", "3": "2", "4": "2"}
    with pytest.raises(ValueError, match=r"line 3.*--unlabelled"):
        rg.read_labels(path := file("id,label\n1,1\n2,-1\n"))
    assert rg.read_labels(path, unlabelled="").tolist() == ["1", "-1"]


def test_a_quoted_cell_keeps_a_line_that_looks_like_a_comment(file):
    assert rg.read_labels(file('id,label\n1,"a\n# b\nc"\n2,d\n'))["1"] == "a\n# b\nc"


@pytest.mark.parametrize("text", ["é", "§¤©\x1b,±¬", "中文", "€ “a”", "Ã"])
def test_utf8_is_never_taken_for_another_encoding(file, text):
    assert rg.files.read_text(file(text)) == text


@seed(0)
@settings(max_examples=60, deadline=None)
@given(
    ids=st.lists(st.integers(0, 30), min_size=2, max_size=12, unique=True),
    spelling=st.sampled_from(["{}", "00{}", "n {}", "é,{}", '"{};', "={}", "#{}"]),
    order=st.permutations(["user", "label", "score"]),
    index=st.booleans(),
    dialect=st.fixed_dictionaries(
        {
            "sep": st.sampled_from(",;\t|"),
            "quoting": st.sampled_from([0, 1, 2]),
            "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
        }
    ),
)
def test_what_pandas_writes_reads_back(tmp_path_factory, ids, spelling, order, index, dialect):
    labels = {spelling.format(n): "ab"[n % 2] for n in ids}
    frame = pd.DataFrame({"user": list(labels), "label": list(labels.values()), "score": 0.5})
    path = save(
        frame[list(order)], tmp_path_factory.getbasetemp() / "y.csv", index=index, **dialect
    )
    known = [spelling.format(n) for n in range(31)]
    assert rg.read_labels(path, known=known).to_dict() == labels


@pytest.mark.parametrize(
    "content",
    [
        "user1,user2\nuser2,user3\nuser3,user4\n",
        "node7 node8\nnode1 node2\nnode3 node4\n",
        "user1,user2\n1,2\n2,3\n3,4\n",
        "u,v\nann,bob\nbob,cy\ncy,di\n",
    ],
)
def test_ids_that_look_like_headings_are_told_by_the_rows_below(file, content):
    assert len(pairs(rg.read_graph(file(content)))) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("New York Boston\nBoston Paris\nParis Rome\n", "line 1: it has 3"),
        ("from,to\n" + "1,2\n" * 5 + "from,to\n3,4\n", "--header"),
        ("".join(f"{n},{n + 5}\n" for n in range(12)) + "3,NA\n", "line 13.*missing"),
    ],
    ids=["spaced", "joined", "gap"],
)
def test_a_row_that_is_no_edge_is_refused(file, content, message):
    with pytest.raises(ValueError, match=message):
        rg.read_graph(file(content))


def test_features_that_count_from_zero_are_no_header(file):
    assert rg.read_features(file("0,1,2,3\n1,3,4,5\n"), NODES).ids.tolist() == ["0", "1"]
