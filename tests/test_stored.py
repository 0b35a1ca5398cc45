"""Files that earlier releases wrote. Never rewrite one: add a file for each new format."""

import json
import shutil
import zipfile

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import robustopt as ro
import robustopt_graph as graph


def test_a_few_shot_model_of_format_1_predicts_as_it_did(root):
    model = graph.load(root / "tests/stored/few-shot-1.safetensors")
    assert model.graph.classes.tolist() == ["left", "right"]
    for table in (
        model.predict(nodes=["n8", "n32"]),
        model.on(model.graph).predict(nodes=["n8", "n32"]),
    ):
        assert table.label.tolist() == ["left", "right"]


def test_a_few_shot_model_of_format_2_keeps_its_weights_and_predicts(root):
    model = graph.load(root / "tests/stored/few-shot-2.safetensors")
    assert model.graph.weights.max() > 1
    assert model.predict(nodes=["n8", "n32"]).label.tolist() == ["left", "right"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_few_shot_model_with_eleven_views_keeps_its_embeddings(root, version):
    path = root / f"tests/stored/few-shot-{version}.safetensors"
    old = {name.rpartition(".")[2]: value for name, value in load_file(path).items()}
    own = old["views"][:, :8] * old["gain"].exp() * (torch.arange(1, 33) / 4) ** (old["tilt"] / 2)
    mixed = torch.stack([own[:, :6].sum(1), own[:, 6], own[:, 7]], 1)
    mixed = (mixed + old["likeness"] * old["views"][:, 8:]).flatten(1)
    expected = F.normalize(F.pad(mixed, (0, 1), value=old["lift"].item()))
    torch.testing.assert_close(graph.load(path).embeddings, expected)


@pytest.mark.parametrize("version", [3, 4, 5])
def test_a_few_shot_model_with_a_pool_predicts_as_it_did(root, version):
    model = graph.load(root / f"tests/stored/few-shot-{version}.safetensors")
    assert model.predict(nodes=["n8", "n32"]).label.tolist() == ["left", "right"]


def test_a_few_shot_model_of_format_5_keeps_its_directions_signs_and_kinds(root):
    stored = graph.load(root / "tests/stored/few-shot-5.safetensors").graph
    assert len(stored.relations) == 4
    assert stored.kinds.sum() == len(stored) // 10


def test_a_checkpoint_of_format_1_resumes(root, tmp_path):
    output = shutil.copytree(root / "tests/stored/run-1", tmp_path / "run")
    config = ro.Config.load(output / "job.yaml").replace(output=output)
    history = config.replace(training=config.training.replace(steps=4)).run().history["robust"]
    assert [row["step"] for row in history] == [0, 2, 4]
    assert history[1]["loss"] == pytest.approx(0.6131375)


def test_a_run_of_format_1_goes_on_with_the_defaults_that_it_began_with(root, tmp_path):
    config = ro.Config.load(root / "tests/stored/run-1/job.yaml")
    output = shutil.copytree(root / "tests/stored/run-1", tmp_path / "run")
    for steps in 4, 12:
        longer = config.replace(training=config.training.replace(steps=steps))
        resumed = longer.replace(output=output).run()
    spelled_out = longer.replace(
        adaptation={"adversary": "wasserstein", "query_adversary": None},
        sharpness={"radius": 0.05, "probability": 0.01},
    ).run()
    losses = [
        [row["loss"] for row in run.history["robust"][1:]]
        for run in (resumed, spelled_out, longer.run())
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert losses[0] != pytest.approx(losses[2], rel=1e-3)


@pytest.mark.parametrize("backbone", ["graphsage", "gcn", "smoothed"])
def test_a_graph_run_of_format_1_resumes_on_the_inputs_that_it_had(root, tmp_path, backbone):
    output = shutil.copytree(root / "tests/stored/graph-runs-1" / backbone, tmp_path / "run")
    config = ro.Config.load(output / "job.yaml")
    longer = config.replace(training=config.training.replace(steps=4))
    old = {"adversary": "wasserstein", "query_adversary": None}
    resumed, afresh = longer.replace(output=output).run(), longer.replace(adaptation=old).run()
    losses = [[row["loss"] for row in run.history["robust"][1:]] for run in (resumed, afresh)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("run", ["hop-mix", "citeseer"])
def test_a_run_of_format_1_resumes_although_its_inputs_have_changed(root, tmp_path, run, request):
    if run == "citeseer":
        request.getfixturevalue("data_folder")
    output = shutil.copytree(root / "tests/stored/graph-runs-1" / run, tmp_path / "run")
    before = torch.load(output / "robust/checkpoint.pt")["state"]
    config = ro.Config.load(output / "job.yaml").replace(output=output)
    for steps in 4, 6:
        history = config.replace(training=config.training.replace(steps=steps)).run().history
    assert [row["step"] for row in history["robust"]] == [0, 2, 4, 6]
    assert history["robust"][1]["loss"] == before["history"][1]["loss"]
    after = torch.load(output / "robust/checkpoint.pt")["state"]["optimizer"]["state"]
    assert {int(moments["step"]) for moments in after.values()} == {6}


def test_a_hop_mix_run_of_format_1_gives_its_trained_mixer(root, tmp_path):
    output = shutil.copytree(root / "tests/stored/graph-runs-1/hop-mix", tmp_path / "run")
    stored = torch.load(output / "robust/checkpoint.pt")["state"]["best"][0][1]
    mixer = ro.Config.load(output / "job.yaml").replace(output=output).trained().learner.module.body
    assert torch.equal(mixer.gain[:4], stored["module.body.gain"][[0, 2, 5, 6]])


@pytest.mark.parametrize("row", ["meta-sgc", "robust"])
def test_a_run_of_format_2_goes_on_as_its_release_would_have(root, tmp_path, row):
    output = shutil.copytree(root / "tests/stored/run-2", tmp_path / "run")
    config = ro.Config.load(output / "job.yaml").replace(output=output, methods=[row])
    for steps in 20, 40:
        report = config.replace(training=config.training.replace(steps=steps)).run()
    expected = json.loads((output / "continued.json").read_text())[row][1:]
    for column in "loss", "validation":
        found = [each[column] for each in report.history[row][1:]]
        assert found == pytest.approx([each[column] for each in expected], rel=1e-4)


def test_a_checkpoint_with_a_zeroed_stretch_is_refused(root, tmp_path):
    output = shutil.copytree(root / "tests/stored/run-2", tmp_path / "run")
    path = output / "robust/checkpoint.pt"
    with zipfile.ZipFile(path) as archive:
        tensor = max((archive.read(n) for n in archive.namelist() if "/data/" in n), key=len)
    path.write_bytes(path.read_bytes().replace(tensor, bytes(len(tensor))))
    with pytest.raises(ValueError, match="damaged"):
        ro.Config.load(output / "job.yaml").replace(output=output, methods=["robust"]).run()
