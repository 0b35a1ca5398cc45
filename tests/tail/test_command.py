import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from gensim.models import KeyedVectors

import robustopt_tail as tail
from robustopt.cli import main
from robustopt_graph import Vectors


@pytest.fixture
def run(graph, x, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("edges.csv", graph.edge_index.T, "%d", ",", header="source,target", comments="")
    tail.write_embeddings(Vectors(pd.Index(graph.ids[::-1]), x[::-1]), "base.txt")
    return lambda words: CliRunner().invoke(main, f"refine --edges edges.csv {words}")


def test_the_command_agrees_with_python_and_keeps_the_order(run, graph, x, problem):
    done = run("--embeddings base.txt --out new.bin --save refiner --json")
    counts = json.loads(done.stdout)
    assert (counts["refined"], counts["heads"]) == (len(problem.tails), len(problem.heads))
    written = KeyedVectors.load_word2vec_format("new.bin", binary=True)
    assert written.index_to_key == [str(node) for node in graph.ids[::-1]]
    np.testing.assert_array_equal(written.vectors[::-1], tail.refine(graph, x))
    assert tail.Refiner.load("refiner").embed(["3"]).shape == (12,)


def test_rows_without_ids_are_the_nodes_by_number(run, graph, x):
    np.save("base.npy", x)
    assert run("--embeddings base.npy --out new.npy --objective links").exit_code == 0
    np.testing.assert_array_equal(np.load("new.npy"), tail.refine(graph, x, objective="links"))


def test_a_table_may_hold_other_columns(run, tmp_path):
    (tmp_path / "base.csv").write_text("note,id,a,b\nok,0,1,2\nfine,1,3,4\n")
    (tmp_path / "edges.csv").write_text("0,1\n")
    assert "--embedding-columns" in run("--embeddings base.csv --out new.csv").output
    assert run("--embeddings base.csv --embedding-columns id,a,b --out new.csv").exit_code == 0
    assert pd.read_csv("new.csv").columns.tolist() == ["node", "a", "b"]


def test_features_and_a_report_whose_labels_change_no_vector(run, graph):
    teams = np.array(["red", "green", "blue"])[graph.y]
    pd.DataFrame({"id": graph.ids, "label": graph.y}).to_csv("labels.csv", index=False)
    pd.DataFrame({"id": graph.ids, "team": np.roll(teams, 3)}).to_csv("nodes.csv", index=False)
    words = "--embeddings base.txt --features nodes.csv"
    found = json.loads(run(f"{words} --out a.npz --report --labels labels.csv --json").stdout)
    assert found["decision"]["feature_weight"] > 0 and found["moved"] == found["refined"]
    assert list(found["report"]) == ["Before", "Neighbour mean", "After"]
    after = found["report"]["After"]
    assert after["accuracy"]["gain"] > after["accuracy"]["gain_ci95"] and "hits@10" in after
    assert "recall@20" in run(f"{words} --out b.npz --report").stdout
    np.testing.assert_array_equal(np.load("a.npz")["vectors"], np.load("b.npz")["vectors"])


def test_the_report_warns_of_vectors_that_remember_the_links(run, graph):
    np.save("walks.npy", tail.DeepWalk(width=16, walks=4)(graph))
    assert "no forecast" in run("--embeddings walks.npy --out new.npy --report").stdout


def test_without_embeddings_it_makes_them(run, graph):
    assert run("--out new.csv").exit_code == 0
    assert pd.read_csv("new.csv", index_col="node").shape == (len(graph), 128)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--embeddings base.txt --out ./base.txt", "no other option's"),
        ("--embeddings base.txt --out new.npy", "holds no ids"),
        ("--embeddings base.txt --base sdne --out new.txt", "not both"),
        ("--method meta-tail2vec --objective links --out new.txt", "default method"),
        ("--max-degree 101 --out new.txt", "from 1 to 100"),
        ("--similarity dot --out new.txt", "needs --objective links"),
        ("--labels base.txt --out new.txt", "Add --report"),
        ("--features base.txt --out base.txt", "no other option's"),
        ("--out new", "names no format"),
    ],
)
def test_a_refusal_writes_nothing(run, tmp_path, words, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = run(words)
    assert done.exit_code and message in done.output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
