import pandas as pd
import pytest

import robustopt_graph as rg

RATINGS = "7,7\n7,8\n8,7\n9,8\n"


@pytest.mark.parametrize("header", ["userId,movieId", "shop_id,brand_id", "User,Item"])
def test_two_kinds_that_share_numbers_are_refused(file, header):
    edges = file(f"{header}\n{RATINGS}", "e.csv")
    with pytest.raises(ValueError, match=r"line 2: '7' is in both.*--node-kinds two"):
        rg.read_graph(edges)
    assert len(rg.read_graph(edges, node_kinds="one")) == 3
    assert len(rg.read_graph(edges, node_kinds="two")) == 5


@pytest.mark.parametrize(
    "header", ["id_1,id_2", "user1,user2", "user_a,user_b", "user_id,friend_id", "fromId,toId"]
)
def test_two_ends_of_one_kind_are_read_without_a_doubt(file, caplog, header):
    assert len(rg.read_graph(file(f"{header}\n{RATINGS}", "e.csv"))) == 3
    assert "--node-kinds" not in caplog.text


def test_the_kinds_keep_their_names_beside_an_empty_column(file):
    edges = file("userId,movieId,rating\n7,7,\n7,8,\n", "e.csv")
    assert rg.read_graph(edges, node_kinds="two").ids.tolist() == ["user:7", "movie:7", "movie:8"]


def test_other_names_merge_with_a_warning(file, caplog):
    assert len(rg.read_graph(file(f"gene,disease\n{RATINGS}", "e.csv"))) == 3
    assert "--node-kinds two" in caplog.text


def test_a_table_of_one_kind_finds_its_nodes_by_its_header(file):
    graph = rg.read_graph(
        file(f"userId,movieId\n{RATINGS}", "e.csv"),
        [
            file("user_id,age\n7,30\n8,40\n9,50\n", "u.csv"),
            file("id,year\nmovie:7,1999\n", "m.csv"),
        ],
        file("movieId,genre\n7,Drama\n8,Comedy\n", "y.csv"),
        node_kinds="two",
    )
    nodes = graph.locate(["user:7", "movie:7"])
    assert graph.features[nodes].tolist() == [[30, 0], [0, 1999]]
    assert graph.labels[nodes].tolist() == [None, "Drama"]


@pytest.mark.parametrize(
    "join",
    ["|".join, ";".join, ", ".join, " ".join, "/".join, str],
    ids=["bar", "semicolon", "comma", "space", "slash", "list"],
)
def test_several_labels_in_a_cell_need_a_choice(tmp_path, join):
    cells = [["Comedy"], ["Drama"], ["War"], ["Comedy", "Drama"], ["War", "Drama"]]
    cells += [["Drama", "War"]]
    path, joined = tmp_path / "y.csv", [join(cell) for cell in cells]
    pd.DataFrame({"node": range(6), "label": joined}).to_csv(path, index=False)
    with pytest.raises(ValueError, match=r"line 5.*6 classes.*--multi-label first"):
        rg.read_labels(path)
    assert rg.read_labels(path, multi_label="first").tolist() == [cell[0] for cell in cells]
    assert rg.read_labels(path, multi_label="whole").tolist() == joined


def test_a_label_may_have_a_comma_or_a_space(tmp_path):
    labels = ["Paris, France", "Lyon, France", "Science", "Science Fiction", "TCP/IP"]
    rg.files.write_table(pd.DataFrame({"node": range(5), "label": labels}), tmp_path / "y.csv")
    assert rg.read_labels(tmp_path / "y.csv").tolist() == labels
