"""Any list of tasks gives what a loop over it gives."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import robustopt as ro
from reference import close, gradient, loop_loss

pytestmark = pytest.mark.usefixtures("float64")
SIZES = st.lists(st.tuples(st.integers(2, 4), st.integers(2, 3)), min_size=1, max_size=9)


class Net(nn.Module):
    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(5, 4, bias=False), nn.Linear(4, 3), middle

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def listed(sizes, length=lambda: ()):
    def part(n):
        return torch.randn(n, *length(), 5), torch.randint(3, (n,))

    return [(*part(support), *part(query)) for support, query in sizes]


def plain(model, loss=F.cross_entropy, **settings):
    return ro.AdversarialAdapter(ro.MAML(model, 0.2), loss, steps=2, adversary=None, **settings)


def assert_is_the_loop(robust, tasks):
    """Check each task's loss, its outputs, and the gradient under a weight for each task."""
    weights = torch.rand(len(tasks))
    losses = torch.stack([loop_loss(robust.learner, [task], 2, loss=robust.loss) for task in tasks])
    expected = gradient(robust, (losses * weights).mean().backward)
    close(gradient(robust, lambda: robust.backward(tasks, weight=weights)), expected)
    found, outputs = robust.backward(tasks, reduction="none", return_outputs=True)
    close(found, losses.detach())
    close(robust.predict(tasks), outputs)
    for row, (x, y, query_x, query_y) in zip(outputs, tasks, strict=True):
        close(row[: len(query_y)], robust.clone().adapt_to(x, y)(query_x).detach())
        assert not row[len(query_y) :].any()


MIDDLES = {
    "rows": torch.tanh,
    "not finite at zero": lambda h: h / h.norm(dim=1, keepdim=True),
    "a mean over samples": lambda h: (h - h.mean(0)).tanh(),
    "a maximum over samples": lambda h: h * h.amax(0),
    "the number of samples": lambda h: h / len(h),
}
LOSSES = {
    "cross-entropy": F.cross_entropy,
    "weighted": lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, 2.0, 5.0])),
    "smoothed": lambda out, y: F.cross_entropy(out, y, label_smoothing=0.2),
    "one logit": lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], (y > 0).double()),
    "written out": lambda out, y: -out.log_softmax(1).gather(1, y[:, None]).sum() / 3,
    "the worst sample": lambda out, y: F.cross_entropy(out, y, reduction="none").max(),
}


@given(sizes=SIZES, middle=st.sampled_from([*MIDDLES]), loss=st.sampled_from([*LOSSES]))
@pytest.mark.parametrize("path", ["stacked", None])
def test_tasks_of_unequal_size_equal_the_loop(path, sizes, middle, loss):
    tasks = listed([*sizes, *[(3, 3)] * 3])
    assert_is_the_loop(plain(Net(MIDDLES[middle]), LOSSES[loss], path=path), tasks)


@pytest.mark.parametrize("middle", ["rows", "a mean over samples"])
def test_a_list_is_batched(middle):
    tasks = listed([(n, 20 - n) for n in range(2, 18)])
    assert plain(Net(MIDDLES[middle])).explain(tasks).kind == "stacked"


@given(sizes=SIZES)
def test_sequences_of_unequal_length_are_never_padded_behind_the_models_back(sizes):
    tasks = listed(sizes * 3, lambda: torch.randint(2, 4, (1,)).tolist())
    robust = plain(Net(lambda h: h.tanh().mean(1)))
    assert_is_the_loop(robust, tasks)
    torch.testing.assert_close([*map(tuple, ro.Tasks.pad(tasks))], tasks)


@pytest.mark.parametrize("is_honoured", [True, False])
def test_sequences_are_padded_to_one_length_if_the_model_honours_its_mask(is_honoured):
    class Pooled(Net):
        def forward(self, words, attention_mask):
            real = attention_mask[..., None] if is_honoured else torch.ones_like(words[..., :1])
            return (super().forward(words) * real).sum(1) / real.sum(1)

    def masked(x):
        return {"words": x, "attention_mask": torch.ones(x.shape[:2])}

    lengths = iter(range(2, 99))
    tasks = listed([(3, 2)] * 8, lambda: [next(lengths)])
    tasks = [(masked(x), y, masked(query_x), query_y) for x, y, query_x, query_y in tasks]
    batched, loop = plain(model := Pooled()), plain(model, path="loop")
    assert batched.explain(tasks).kind == ("stacked" if is_honoured else "loop")
    close(*(gradient(model, lambda a=a: a.backward(tasks)) for a in (batched, loop)))


@pytest.mark.parametrize("bad", [{"weight": [1.0, 2.0]}, {"reduction": "sum"}])
def test_a_wrong_weight_or_reduction_is_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        plain(Net()).backward(listed([(2, 2)] * 3), **bad)
