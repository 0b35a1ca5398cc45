import json

import pandas as pd
import pytest
from click.testing import CliRunner

from robustopt.cli import main


@pytest.fixture
def files(make_graph, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = make_graph()
    ids = pd.Index([f"{node:03}" for node in range(360)], name="id")
    pd.DataFrame(ids.to_numpy()[data.edge_index.T], columns=["from", "to"]).to_csv(
        "edges.csv", index=False
    )
    pd.DataFrame(data.x.numpy(), ids).add_prefix("f").to_csv("features.csv")
    labels = pd.Series([f"kind {y}" for y in data.y.tolist()], ids, name="label")
    labels.to_csv("all.csv")
    labels[:120].to_csv("some.csv")
    labels[data.y.numpy() < 4].to_csv("base.csv")
    labels.iloc[[4, 5, 10, 11]].to_csv("support.csv")
    return labels


def run(line, code=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout if code == 0 else result.output


CLASSIFY = "classify --edges edges.csv --features features.csv"


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("--labels some.csv", 240),
        ("--labels base.csv --support support.csv", 116),
        ("--labels base.csv --support support.csv --transductive", 116),
    ],
)
def test_classify_labels_the_rest_under_the_users_ids(files, options, count):
    printed = json.loads(run(f"{CLASSIFY} {options} --out out.csv --json"))
    table = pd.read_csv("out.csv", dtype={"node": str})
    accuracy = 100 * (table.label.to_numpy() == files[table.node].to_numpy()).mean()
    assert printed["nodes"] == len(table) == count
    assert accuracy > 90
    assert abs(printed["estimate"]["accuracy"] - accuracy) < 8


def test_classify_says_when_it_cannot_estimate(files):
    assert "too few labels" in run(f"{CLASSIFY} --support support.csv --out out.csv")


def test_new_classes_can_compete_with_the_known_ones(files):
    known = files[(files < "kind 4") & (files.index < "180")]
    known.to_csv("known.csv")
    options = "--labels known.csv --support support.csv --with-known --probabilities --no-estimate"
    assert run(f"{CLASSIFY} {options} --out out.csv").count("\n") == 1
    table = pd.read_csv("out.csv", dtype={"node": str}, index_col="node")
    chances = table[[f"p(kind {kind})" for kind in range(6)]]
    assert (table.label == files[table.index]).mean() > 0.75
    assert chances.sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-4)
    assert chances.idxmax(axis=1).tolist() == [f"p({label})" for label in table.label]
    assert "needs both" in run(f"{CLASSIFY} --labels known.csv --with-known --out out.csv", 2)


def test_classify_overwrites_no_input(files):
    assert "file of labels" in run(f"{CLASSIFY} --labels some.csv --out some.csv", 2)
    assert len(pd.read_csv("some.csv")) == 120


def test_an_unknown_support_node_is_named_and_the_old_output_stays(files, tmp_path):
    (tmp_path / "support.csv").write_text("id,label\n004,a\n5,b\n")
    (tmp_path / "out.csv").write_text("old")
    assert "'5'" in run(f"{CLASSIFY} --support support.csv --out out.csv", 1)
    assert (tmp_path / "out.csv").read_text() == "old"


def test_evaluate_sets_the_baseline_beside_the_default_under_attack(files, tmp_path):
    line = "evaluate --edges edges.csv --features features.csv --labels all.csv --shots 3"
    line += " --splits 2 --episodes 6 --robustness --plot curves.png --json"
    rows = {row["method"]: row for row in json.loads(run(line))["results"]}
    assert list(rows) == ["baseline", "features alone", "default", "default, transductive"]
    assert rows["baseline"]["accuracy"] >= rows["features alone"]["accuracy"] > 60
    alone = rows["features alone"]
    assert alone["more"]["random flips=0.5"]["mean"] == pytest.approx(alone["accuracy"])
    assert alone["more"]["wrong labels=1"]["mean"] < alone["accuracy"]
    assert (tmp_path / "curves.png").stat().st_size > 10_000


def test_adversarial_flips_leave_the_features_alone_untouched(files):
    line = "evaluate --edges edges.csv --features features.csv --labels all.csv --edge-attack"
    alone = json.loads(run(f"{line} --splits 1 --episodes 4 --json"))["results"][1]
    assert alone["more"]["adversarial flips=0.05"]["mean"] == pytest.approx(alone["accuracy"])


def test_evaluate_takes_any_backbone_from_yaml(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "{dataset: digits, backbone: gcn, sampler: {name: far-episodes, max_splits: 2},"
        " methods: [plain], training: {steps: 2, validation_tasks: 2}, episodes: 4}"
    )
    assert "meta-gcn" in run(f"evaluate {tmp_path / 'job.yaml'}")
    assert "in the file" in run(f"evaluate {tmp_path / 'job.yaml'} --shots 3", 2)


def test_evaluate_leaves_out_a_class_too_small_for_an_episode(files, caplog):
    files.mask(files.index == "000", "stray").to_csv("all.csv")
    assert "default" in run("evaluate --edges edges.csv --labels all.csv --splits 1 --episodes 2")
    assert "['stray']" in caplog.text


def test_a_missing_device_is_named(files):
    assert "not available" in run(f"{CLASSIFY} --labels some.csv --out out.csv --device gpu", 1)
