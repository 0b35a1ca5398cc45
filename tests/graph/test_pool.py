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
    found = Pool.of(shipped()).weights(*scores_and_labels(8000, truth), ONE)
    torch.testing.assert_close(found, truth, atol=0.2, rtol=0)


def test_the_adapter_on_padded_tasks_gives_the_weights_that_predict():
    pool = Pool.of(shipped()).requires_grad_()
    scores, y = scores_and_labels(10, torch.full((len(EXPERTS),), 0.3))
    offsets = torch.tensor([0, 0, 0, -100.0]).expand(1, 12, 4)
    x = F.pad(scores, (0, 0, 0, 1, 0, 2))[None], offsets, ONE.expand(1, 12, -1)
    adapter = ro.AdversarialAdapter(ro.ClosedForm(pool), F.cross_entropy, steps=0, adversary=None)
    found = adapter.predict(ro.Tasks(x, F.pad(y, (0, 2))[None], x))[0, :10, :3]
    torch.testing.assert_close(
        found, scores @ pool.weights(scores, y, ONE, doubt=0), atol=1e-3, rtol=0
    )
