"""Input past a limit, and a machine at one, get a quick and clear error and lose nothing."""

import errno
import pathlib

import pytest
from click.testing import CliRunner

import robustopt as ro
from robustopt.cli import main
from robustopt.experiments import checkpoint, memory

JOB = "dataset: digits\nbackbone: sgc\nsampler: {name: episodes, max_splits: 1}\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB, "aliases"),
        ("dataset: &a [*a]", "aliases"),
        ("dataset: " + "[" * 5000, "nests deeper"),
        (JOB.replace("sgc", "{name: sgc, hidden: 10000000000}"), "The model needs about"),
        (JOB + "training: {tasks: 10000000000000}", "allocate"),
    ],
    ids=["aliases", "a cycle", "nesting", "a wide model", "many tasks"],
)
def test_a_job_that_would_blow_up_is_refused(tmp_path, text, cause):
    (tmp_path / "job.yaml").write_text(text)
    done = CliRunner().invoke(main, ["train", str(tmp_path / "job.yaml")], catch_exceptions=False)
    assert done.exit_code == 1
    assert cause in done.stderr


def test_ordinary_aliases_work(tmp_path):
    (tmp_path / "job.yaml").write_text(
        JOB + "adaptation: {adversary: &a {name: norm-ball}, query_adversary: *a}"
    )
    assert ro.Config.load(tmp_path / "job.yaml").adaptation["query_adversary"] == {
        "name": "norm-ball"
    }


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CONTAINER_LIMITS", [file := tmp_path / "memory.max"])
    file.write_text("max\n")
    ro.require_memory("The work", 10**8, "")
    file.write_text("100000000\n")
    with pytest.raises(MemoryError, match=r"0\.4 GB.*0\.1 GB"):
        ro.require_memory("The work", 10**8, "")


@pytest.fixture
def stored(tmp_path):
    config = ro.Config(
        dataset={"name": "digits", "neighbours": 10},
        backbone="sgc",
        sampler={"name": "episodes", "max_splits": 1},
        training=ro.Training(steps=1, validation_tasks=2),
        methods=["robust"],
        episodes=2,
        output=tmp_path,
    )
    config.run()
    return config.replace(training=config.training.replace(steps=2))


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(stored, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = stored.output / "robust/checkpoint.pt"
    before = file.read_bytes()
    monkeypatch.setattr(pathlib.Path, "write_bytes", fail)
    with pytest.raises(OSError, match=r"No space.*robust.checkpoint\.pt"):
        stored.run()
    assert file.read_bytes() == before


def test_changed_data_is_named_and_not_resumed(stored):
    with pytest.raises(ValueError, match=r"dataset\.neighbours was 10, is now 11"):
        stored.replace(dataset={"name": "digits", "neighbours": 11}).run()
    parts = ro.build("backbones", stored.backbone), ro.build("samplers", stored.sampler)
    data = ro.build("datasets", {"name": "digits", "neighbours": 11})
    with pytest.raises(ValueError, match=r"the data.*has changed"):
        ro.compare(data, *parts, stored.rows(), output=stored.output)


def test_two_runs_cannot_share_a_folder(stored):
    with (
        checkpoint.claimed(stored.output / "robust"),
        pytest.raises(ValueError, match="Another run"),
    ):
        stored.run()
    assert stored.run().history["robust"][-1]["step"] == 2
