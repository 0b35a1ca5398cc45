from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import robustopt as ro
from robustopt_learn2learn import Tasksets, draw


@pytest.fixture
def taskset(l2l):
    def make(ways=3, cached=-1):
        y = torch.arange(60) % 6
        x = 3 * torch.randn(6, 8)[y] + torch.randn(60, 8)
        data = l2l.data.MetaDataset(torch.utils.data.TensorDataset(x, y))
        steps = l2l.data.transforms
        choose = steps.FusedNWaysKShots(data, n=ways, k=4)
        return l2l.data.Taskset(
            data, [choose, steps.LoadData(data), steps.RemapLabels(data)], cached
        )

    return make


def test_each_class_gives_its_shots_to_the_support_set(taskset):
    tasks = draw(taskset(), 5, shots=1)
    assert tasks.support_y.sort().values.tolist() == [[0, 1, 2]] * 5
    assert tasks.query_x.shape == (5, 9, 8)
    with pytest.raises(ValueError, match="no query"):
        draw(taskset(), 5, shots=4)


def test_tasksets_are_a_sampler(l2l, taskset):
    data = SimpleNamespace(train=taskset(), validation=None, test=taskset())
    backbone = SimpleNamespace(prepare=lambda _: None, build=lambda _, ways: nn.Linear(8, ways))
    ro.testing.check_sampler(Tasksets(), data)
    learner = partial(l2l.algorithms.MetaSGD, lr=0.1)
    methods = {"robust": ro.Method(learner=learner, training=ro.Training(steps=3))}
    report = ro.compare(data, backbone, Tasksets(), methods, episodes=10, progress=False)
    assert report.results()[0]["accuracy"] > 80


def test_cached_tasksets_with_more_test_ways_give_paired_comparisons(taskset):
    data = SimpleNamespace(train=taskset(3, 20), validation=None, test=taskset(5, 20))
    backbone = SimpleNamespace(prepare=lambda _: None, build=lambda _, ways: nn.Linear(8, ways))
    method = ro.Method(learner=partial(ro.MAML, lr=0.01), training=ro.Training(steps=3))
    first, second = ro.compare(
        data, backbone, Tasksets(), {"a": method, "b": method}, episodes=10
    ).scores.values()
    assert first["accuracy"].tolist() == second["accuracy"].tolist()


def test_a_fixed_pool_of_tasks_follows_the_seed(taskset):
    made = [taskset(3, 4) for _ in range(3)]
    pools = []
    for seed, each in zip((0, 0, 1), made, strict=True):
        with ro.seeded(seed):
            draw(each, 40, shots=1)
        pools.append({repr([d.index for d in task]) for task in each.sampled_descriptions.values()})
    assert pools[0] == pools[1] != pools[2]
