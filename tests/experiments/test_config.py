import json

import pytest
import torch
import yaml
from click.testing import CliRunner

from robustopt.cli import main

SMALL = {
    "dataset": "digits",
    "backbone": "sgc",
    "sampler": {"name": "episodes", "max_splits": 2},
    "adaptation": {"steps": 2},
    "sharpness": {"probability": 0.5},
    "training": {"steps": 4, "validate_every": 2, "validation_tasks": 10},
    "episodes": 10,
}


@pytest.fixture
def train(tmp_path):
    def run(text=None, **changes):
        file = tmp_path / "config.yaml"
        file.write_text(text or yaml.safe_dump(SMALL | changes))
        return CliRunner().invoke(main, ["train", str(file), "--json"])

    return run


def test_a_run_prints_every_row_and_repeats_for_its_seed(train):
    first = train().stdout
    rows = json.loads(first)["results"]
    names = ["untrained", "meta-sgc", "adversarial", "sharpness", "robust"]
    assert [row["method"] for row in rows] == names
    assert all(60 < row["accuracy"] <= 100 and row["ci95"] > 0 for row in rows)
    assert train().stdout == first != train(seed=1).stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"episode": 3}, "Did you mean 'episodes'"),
        ({"backbone": "SGD"}, "Did you mean 'sgc'"),
        ({"backbone": {"name": "sgc", "hop": 1}}, "Did you mean 'hops'"),
        ({"adaptation": {"adversary": "wasserstien"}}, "Did you mean 'wasserstein'"),
        ({"sharpness": {"probability": 2}}, "less than or equal to 1"),
        ({"sampler": {"name": "episodes", "shots": 500}}, "too few nodes"),
        (
            {"sampler": {"name": "episodes", "test_classes": [0, 1], "train_classes": [1, 2]}},
            "overlap in [1]",
        ),
        ({"learner": {"name": "maml", "lr": 1e20}}, "diverged"),
        ({"text": "dataset: !!python/object/apply:os.getpid []"}, "not valid YAML"),
        ({"text": "seed: 1\nseed: 2"}, "'seed' is given twice"),
    ],
)
def test_mistakes_end_in_a_message_that_names_them(train, changes, message):
    result = train(**changes)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not result.stdout


def test_a_resumed_run_equals_an_uninterrupted_one(train, tmp_path):
    def state(folder, *lengths):
        for steps in lengths:
            training = SMALL["training"] | {"steps": steps}
            result = train(methods=["robust"], output=str(tmp_path / folder), training=training)
        saved = torch.load(tmp_path / folder / "robust/checkpoint.pt")["state"]
        log = (tmp_path / folder / "robust/metrics.csv").read_text()
        return saved["learner"], result.stdout, log

    whole, resumed = state("whole", 8), state("resumed", 4, 8)
    torch.testing.assert_close(resumed[0], whole[0], rtol=0, atol=0)
    assert resumed[1:] == whole[1:]


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(train, tmp_path):
    run = {"methods": ["robust"], "output": str(tmp_path)}
    train(**run)
    file = tmp_path / "robust/checkpoint.pt"
    saved = file.read_bytes()
    assert "adaptation.steps was 2, is now 3" in train(**run, adaptation={"steps": 3}).stderr
    assert file.read_bytes() == saved
    file.write_bytes(saved[: len(saved) // 2])
    assert "truncated" in train(**run).stderr
