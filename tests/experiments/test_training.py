import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import robustopt as ro
from reference import random_tasks


@pytest.mark.parametrize(("scores", "best"), [([3, 1, 2], 0), ([1, 3, 2], 1)])
def test_the_best_validated_step_is_kept_even_if_it_is_the_first(scores, best):
    maml, seen = ro.MAML(nn.Linear(30, 2), 0.1), []

    def validate():
        seen.append(maml.module.weight.detach().clone())
        return [scores[len(seen) - 1]]

    ro.meta_train(
        ro.AdversarialAdapter(maml, F.cross_entropy),
        ro.SharpnessMetaOptimizer(torch.optim.Adam(maml.parameters())),
        lambda _: random_tasks(),
        steps=2,
        validate=validate,
        validate_every=1,
    )
    assert [torch.equal(maml.module.weight, w) for w in seen] == [i == best for i in range(3)]


def test_intervals_count_splits_as_the_samples():
    scores = torch.rand(5, 40).double().numpy()
    low, high = stats.ttest_1samp(scores.mean(axis=1), 0).confidence_interval()
    assert ro.interval(scores) == pytest.approx(((low + high) / 2, (high - low) / 2))
