import difflib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest

import robustopt as ro


@pytest.fixture
def example(root, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        try:
            runpy.run_path(str(root / "examples" / name), run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, capsys.readouterr().err
        return capsys.readouterr().out

    return run


def numbers(text):
    return [float(found) for found in re.findall(r"\d+\.\d+", text)]


@pytest.mark.parametrize("version", ["before", "after"])
def test_the_learn2learn_script_learns(l2l, example, version):
    losses = numbers(example(f"learn2learn_{version}.py", "61"))
    assert min(losses[1:]) < 0.8 * losses[0]


def test_wrapping_the_learn2learn_script_changes_five_lines(root):
    texts = [(root / f"examples/learn2learn_{v}.py").read_text() for v in ("before", "after")]
    changes = difflib.ndiff(*map(str.splitlines, texts))
    assert sum(line.startswith("- ") for line in changes) == 5


def test_reptile_learns_sine_waves(example):
    before, after = numbers(example("sine_reptile.py", "--steps", "150"))
    assert after < 0.7 * before


def test_the_cora_example_prints_its_five_rows(data_folder, example):
    rows = json.loads(example("meta_sgc_cora.py", "--steps", "1", "--json"))["results"]
    assert [row["method"] for row in rows][::2] == ["untrained", "adversarial", "robust"]
    assert rows[-1]["accuracy"] > 75 > rows[-1]["more"]["l2 attack=0.05"]["mean"]


def test_omniglot_is_above_chance_after_a_few_steps(data_folder, example):
    table = example("omniglot_conv4.py", "--steps", "5", "--episodes", "10")
    assert all(numbers(row)[0] > 30 for row in table.splitlines()[1:3])


def test_every_yaml_example_is_valid(root):
    files = [file for file in root.glob("examples/**/*.yaml") if file.parent.name != "plugin"]
    assert files
    for file in files:
        config = ro.Config.load(file)
        assert config.rows()
        ro.build("backbones", config.backbone), ro.build("samplers", config.sampler)


def test_the_example_plugin_installs_conforms_and_trains_from_yaml(root, tmp_path):
    source, site = shutil.copytree(root / "examples/plugin", tmp_path / "plugin"), tmp_path / "site"

    def python(*arguments):
        command = [sys.executable, "-m", *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    environment = {**os.environ, "PYTHONPATH": str(site)}
    python("pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    python("pytest", source / "test_example.py")
    rows = json.loads(python("robustopt", "train", source / "train.yaml", "--json"))["results"]
    assert [row["method"] for row in rows] == ["meta-perceptron", "robust"]
    assert rows[1]["accuracy"] > 70


def test_the_intent_classifier_is_exported_and_answers(
    data_folder, peft, example, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    printed = example("clinc_intents.py", "--steps", "2", "--episodes", "10")
    assert min(numbers(printed)) > 60
    assert "['play some jazz', 'book a table for two']" in printed
    assert (tmp_path / "intents.pt2").exists()


def test_tox21_beats_chance_beside_fingerprints(data_folder, rdkit, example):
    rows = example("tox21.py", "--steps", "3", "--episodes", "20").splitlines()[1:4]
    assert [row.split()[0] for row in rows] == ["fingerprints", "plain", "robust"]
    assert all(numbers(row)[0] > 52 for row in rows)
