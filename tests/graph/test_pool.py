import pytest
import torch
import torch.nn.functional as F

import robustopt as ro
from robustopt_graph.fewshot.panel import EXPERTS, TRAITS
from robustopt_graph.fewshot.pool import Pool, shipped

ONE = F.one_hot(torch.tensor(0), len(TRAITS)).float()


def scores_and_labels(rows, weights):
    rng = torch.Generator().manual_seed(0)
    scores = torch.randn(rows, 3, len(EXPERTS), generator=rng)
    return scores, torch.multinomial((scores @ weights).softmax(-1), 1, generator=rng)[:, 0]


@pytest.mark.parametrize("size", [0, 1.5])
def test_many_held_out_examples_overrule_the_prior(size):
    truth = size * F.one_hot(torch.tensor(2), len(EXPERTS)).float()
    found = Pool.of(shipped()).weights(*scores_and_labels(32_000, truth), ONE)
    torch.testing.assert_close(found, truth, atol=0.1, rtol=0)


def crowd_of(scores):
    return torch.stack([scores.mean(0), scores.var(0)])


@pytest.mark.parametrize(
    ("common", "low", "high"), [(0.5, -0.1, 0.1), (0.9, 0.3, 3), (0.1, -3, -0.3)]
)
def test_a_class_that_is_commoner_in_the_graph_than_among_the_examples_gains(common, low, high):
    def scores(y):
        noise = torch.randn(len(y), 2, len(EXPERTS), generator=torch.Generator().manual_seed(0))
        return noise + F.one_hot(y)[..., None]

    y, others = torch.arange(400) % 2, (torch.arange(2000) >= 2000 * common).long()
    task = scores(y), y, ONE, torch.ones(len(EXPERTS))
    first, second = Pool.of(shipped()).sizes(*task, crowd_of(scores(others)))
    assert low < first - second < high


def test_the_adapter_on_padded_tasks_gives_the_logits_that_predict():
    pool = Pool.of(shipped()).requires_grad_()
    scores, y = scores_and_labels(10, torch.full((len(EXPERTS),), 0.3))
    crowd = crowd_of(scores[:4])
    shared = torch.tensor([0, 0, 0, -100.0]), ONE, F.pad(crowd, (0, 0, 0, 1))
    x = F.pad(scores, (0, 0, 0, 1, 0, 2))[None], *(e.expand(1, 12, *e.shape) for e in shared)
    adapter = ro.AdversarialAdapter(ro.ClosedForm(pool), F.cross_entropy, steps=0, adversary=None)
    found = adapter.predict(ro.Tasks(x, F.pad(y, (0, 2))[None], x))[0, :10, :3]
    weights = pool.weights(scores, y, ONE)
    expected = scores @ weights + pool.sizes(scores, y, ONE, weights, crowd)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
