import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

import robustopt as ro

X, Y = torch.arange(120.0)[:, None], torch.arange(120) % 15
FORMS = {
    "tensors": (X, Y),
    "arrays and names": (X.numpy(), [f"class {label:02}" for label in Y]),
    "TensorDataset": TensorDataset(X, Y),
    "Dataset": Subset(TensorDataset(X, Y), range(120)),
    "list": [(x, int(y)) for x, y in zip(X, Y, strict=True)],
}


@given(
    ways=st.integers(2, 5),
    shots=st.integers(1, 4),
    queries=st.integers(1, 4),
    seed=st.integers(0, 99),
)
def test_episodes_are_labelled_right_and_their_classes_are_disjoint(ways, shots, queries, seed):
    split, used = ro.Episodes(ways=ways, shots=shots, queries=queries).split((X, Y), seed), []
    for source in split.train, split.validation, split.test:
        tasks = source(20)
        items = torch.cat([tasks.support_x, tasks.query_x], 1)[..., 0].long()
        classes, labels = items % 15, torch.cat([tasks.support_y, tasks.query_y], 1)
        assert torch.equal(
            classes[:, None] == classes[..., None], labels[:, None] == labels[..., None]
        )
        assert all(len(row.unique()) == ways * (shots + queries) for row in items)
        used += classes.unique().tolist()
    assert len(used) == len(set(used))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_data_gives_the_same_tasks(form):
    tasks, expected = (ro.Episodes().split(data).test(3) for data in (FORMS[form], (X, Y)))
    torch.testing.assert_close(vars(tasks), vars(expected))
    ro.testing.check_sampler(ro.Episodes(), FORMS[form])


def test_nested_inputs_keep_their_keys():
    tasks = ro.Episodes().source(({"a": X, "b": -X}, Y))(2, np.random.default_rng(0))
    assert torch.equal(tasks.query_x["a"], -tasks.query_x["b"])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((X[:9], Y), "a row for each"),
        ((X, X[:, 0] / 7), "whole number"),
        ((X[:60], Y[:60]), "too few"),
    ],
)
def test_bad_data_is_named(data, cause):
    with pytest.raises(ValueError, match=cause):
        ro.Episodes().split(data)


@pytest.mark.parametrize("validation", [0, 2])
def test_a_stored_run_from_yaml_gives_back_its_best_model(tmp_path, validation):
    sampler = {
        "name": "class-episodes",
        "ways": 2,
        "max_splits": 2,
        "validation_classes": validation,
    }
    training = ro.Training(steps=4, validate_every=2, validation_tasks=4)
    config = ro.Config(
        dataset="digits",
        backbone="sgc",
        sampler=sampler,
        training=training,
        methods=["robust"],
        episodes=2,
        output=tmp_path,
    )
    trained = config.run().learners["robust"][1]
    torch.testing.assert_close(config.trained(split=1).learner.state_dict(), trained.state_dict())
