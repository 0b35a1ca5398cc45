import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from click.testing import CliRunner
from torch_geometric.data import Data

import robustopt_graph as rg
from robustopt.cli import main

NODES = np.arange(60)
RING = np.stack([NODES, np.roll(NODES, 1)])
KIND = np.array(["cat", "dog", "eel"])[NODES % 3]


@pytest.fixture
def raw():
    columns = {
        "age": np.where(NODES == 4, np.nan, 20.0 + NODES),
        "views": np.where(NODES < 57, NODES, 10**6),
        "adult": NODES % 2 == 0,
        "city": np.where(NODES % 5 < 2, "New York", "Oslo"),
        "bio": [f'Likes "{"tea" if n % 4 else "jazz"}", and;\nmore\nof n{n}' for n in NODES],
    }
    return pd.DataFrame(columns).rename_axis("id")


@pytest.fixture
def read(tmp_path):
    np.save(tmp_path / "edges.npy", RING)

    def run(*contents, **options):
        paths = [tmp_path / f"x{number}.csv" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(content if isinstance(content, str) else content.to_csv())
        return rg.read_graph(tmp_path / "edges.npy", paths, **options)

    return run


def table(graph):
    return pd.DataFrame(sp.csr_array(graph.features).toarray(), columns=graph.feature_names)


def standard(x):
    return (x - x.mean()) / x.std(ddof=0)


def test_each_kind_of_column_gets_its_encoding(read, raw):
    x = table(read(raw))
    np.testing.assert_allclose(x["age"], standard(raw.age.fillna(raw.age.median())), atol=1e-6)
    np.testing.assert_allclose(x["log views"], standard(np.log1p(raw.views)), atol=1e-6)
    assert x["age is missing"].tolist() == (NODES == 4).tolist()
    assert x["adult"].tolist() == raw.adult.tolist()
    assert x["city=new york"].tolist() == (NODES % 5 < 2).tolist()
    assert x["bio=jazz"].tolist() == (NODES % 4 == 0).tolist()
    assert "bio=n7" not in x


def test_every_container_and_a_dataframe_give_the_same_features(read, raw, tmp_path):
    expected, shuffled = table(read(raw)), raw.sample(frac=1, random_state=0)
    raw.to_parquet(tmp_path / "x.parquet")
    raw.to_excel(tmp_path / "x.xlsx")
    sources = tmp_path / "x.parquet", tmp_path / "x.xlsx", shuffled
    graphs = [rg.read_graph(tmp_path / "edges.npy", source) for source in sources]
    graphs += [
        read(shuffled.to_csv(sep=";", decimal=",", na_rep="N/A")),
        rg.as_graph(RING, features=shuffled),
        rg.as_graph(Data(x=raw, edge_index=torch.tensor(RING))),
    ]
    for graph in graphs:
        pd.testing.assert_frame_equal(table(graph), expected, atol=1e-5, check_column_type=False)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["yes", "No", "YES"], [1, 0, 1]),
        (["$5", "$7.50", "$ 9"], [5, 7.5, 9]),
        (["5%", "7 %", "\N{MINUS SIGN}9%"], [5, 7, -9]),
        (["2024-01-01", "2024-01-03", "2024-01-02T12:00"], [0, 2, 1.5]),
        (["1 Jan 2024", "January 3, 2024", "2024/01/02"], [0, 2, 1]),
        (["1", "null", "3"], [1, 2, 3]),
    ],
)
def test_values_are_read_as_people_write_them(read, cells, expected):
    assert read(pd.DataFrame({"a": cells}).rename_axis("id")).features[:3, 0].tolist() == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2o", "3"], "line 3.*'2o'.*--categories"),
        (["1", "inf", "3"], "line 3.*'inf'"),
        (["1 200", "2 400", "3 100"], "line 2.*'1 200'"),
        (["01/02/2024", "03/02/2024"], "line 2.*2024-01-31"),
        (["ann", "bo", "cy"], "no column that can serve"),
    ],
)
def test_a_doubtful_column_is_refused(read, cells, message):
    with pytest.raises(ValueError, match=message):
        read(pd.DataFrame({"a": cells}).rename_axis("id"))


def test_last_columns_may_be_mostly_or_wholly_empty(read):
    x = table(read("id,a,b,c,d\n0,1,,,\n1,2,5,,\n2,3,5,,\n3,4,5,7,\n4,5,6,,\n"))
    assert x.columns.tolist() == ["a", "b", "c", "b is missing", "c is missing"]
    assert x.a[:5].tolist() == [1, 2, 3, 4, 5]


def test_codes_are_categories_and_other_ids_are_left_out(read):
    frame = pd.DataFrame({"zip": 10 + NODES % 2, "shop_id": NODES % 2, "user_id": 900 + NODES})
    graph = read(frame.rename_axis("node"), categories=["Zip"])
    assert graph.feature_names.tolist() == ["zip=10", "zip=11", "shop_id=0", "shop_id=1"]
    with pytest.raises(ValueError, match=r"--categories.*'zap'"):
        read(frame.rename_axis("node"), categories=["zap"])


def test_several_files_are_joined_by_id(read, tmp_path):
    first, second = "id,a\n0,1\n1,2\n", "b,key\n5,1\n6,2\n"
    graph = read(first, second, feature_columns=[["id"], ["key"]])
    assert table(graph)[["a", "b"]][:3].to_numpy().tolist() == [[1, 0], [2, 5], [0, 6]]
    (tmp_path / "x.json").write_text(json.dumps({"2": ["w"]}))
    found = rg.read_features([tmp_path / "x0.csv", tmp_path / "x.json"], NODES)
    assert found.ids.tolist() == ["0", "1", "2"]
    assert found.matrix.toarray().tolist() == [[1, 0], [2, 0], [0, 1]]


@pytest.mark.parametrize("role", ["labels", "support"])
@pytest.mark.parametrize(
    "leak",
    [{"kind": KIND}, {"Species": KIND}, {"code": 7 - NODES % 3}, {"kind_cat": KIND == "cat"}],
)
def test_labels_stay_out_of_the_features(read, tmp_path, caplog, role, leak):
    pd.DataFrame({"id": NODES, "kind": KIND})[:45].to_csv(tmp_path / "y.csv", index=False)
    frame = pd.DataFrame({"age": NODES, **leak}).rename_axis("id")
    assert read(frame, **{role: tmp_path / "y.csv"}).feature_names.tolist() == ["age"]
    assert "give the labels away" in caplog.text


@pytest.mark.parametrize("header", ["", "id,a,y\n"])
def test_one_table_may_hold_both_features_and_a_few_labels(read, tmp_path, header):
    options = {"labels": tmp_path / "x0.csv", "label_columns": ["1", "3"]}
    graph = read(header + "0,5,1\n1,6,0\n2,7,\n", feature_columns=["1", "2", "3"], **options)
    assert graph.features[:3].tolist() == [[5], [6], [7]]


def test_a_coordinate_is_not_taken_for_the_label_of_the_same_name(read, tmp_path):
    pd.DataFrame({"id": NODES, "y": NODES % 2}).to_csv(tmp_path / "y.csv", index=False)
    frame = pd.DataFrame({"x": NODES, "y": -NODES}).rename_axis("id")
    assert read(frame, labels=tmp_path / "y.csv").feature_names.tolist() == ["x", "y"]


def test_a_dataframe_loses_its_labels_and_must_name_every_node():
    frame = pd.DataFrame({"age": NODES, "kind": KIND})
    data = Data(x=frame, edge_index=torch.tensor(RING), y=torch.tensor(NODES % 3))
    assert rg.as_graph(data).feature_names.tolist() == ["age"]
    with pytest.raises(ValueError, match="one row for each node"):
        rg.as_graph(RING, features=frame[1:])


def classified(tmp_path, nodes, label, *options):
    """Hide every other label in a table that also holds the features, and predict them."""
    hidden = nodes.assign(**{label: nodes[label].astype(object).mask(nodes.index % 2 == 1)})
    hidden.to_csv(path := tmp_path / "nodes.csv", index=False)
    files = ["--features", path, "--labels", path, "--out", tmp_path / "out.csv"]
    result = CliRunner().invoke(main, ["classify", "--no-estimate", *map(str, [*files, *options])])
    assert result.exit_code == 0, result.output
    return pd.read_csv(tmp_path / "out.csv", dtype={"label": str}, index_col="node")


def test_twitch_runs_from_its_raw_columns(data_folder, tmp_path):
    from sklearn.metrics import roc_auc_score

    folder = data_folder / "twitch-ptbr"
    edges, nodes = folder / "PTBR_edges.csv", pd.read_csv(folder / "PTBR_target.csv")
    columns = "--label-columns", "partner"
    found = classified(tmp_path, nodes, "partner", "--edges", edges, "--probabilities", *columns)
    assert roc_auc_score(nodes.set_index("new_id").partner[found.index], found["p(True)"]) > 0.9
    path = folder / "PTBR_target.csv"
    graph = rg.read_graph(edges, path, path, label_columns=["partner"])
    assert graph.feature_names.tolist() == ["days", "mature", "log views"]


def test_cora_runs_from_its_raw_text(data_folder, tmp_path):
    folder = data_folder / "cora-text"
    text, group = (
        rg.files.read_text(folder / name).splitlines() for name in ("data.txt", "group.txt")
    )
    nodes = pd.DataFrame({"id": range(len(text)), "abstract": text, "topic": group})
    options = "--edges", folder / "graph.txt", "--label-columns", "id,topic"
    found = classified(tmp_path, nodes, "topic", *options)
    truth = nodes.topic[found.index]
    assert (found.label == truth)[truth != ""].mean() > 0.8
