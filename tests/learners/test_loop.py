"""A copy adapts every weight that it should, through any layer, or says why it cannot."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import robustopt as ro
from reference import assert_is_derivative, close, gradient, random_tasks

pytestmark = pytest.mark.usefixtures("float64")
IDS = torch.tensor([[0, 3, 3], [1, 2, 0], [2, 2, 1], [3, 1, 0]])


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(30, 4), nn.Linear(4, 2), function

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def plain(learner, loss=F.cross_entropy, **settings):
    return ro.AdversarialAdapter(learner, loss, **{"steps": 2, "adversary": None, **settings})


def bags(mode, flat=False, **options):
    offsets = torch.tensor([0, 2, 2, 7]) if flat else None
    return lambda h: F.embedding_bag(
        IDS.flatten() if flat else IDS, h, offsets, mode=mode, **options
    )


def attention(h):
    return F.scaled_dot_product_attention(*[h[None, None]] * 3)[0, 0]


ONCE_DIFFERENTIABLE = {
    "hardsigmoid": lambda h: h * F.hardsigmoid(3 * h, inplace=True),
    "sum of a bag": bags("sum", per_sample_weights=IDS.double().cos()),
    "mean of a bag": bags("mean", True, padding_idx=1),
    "maximum of a bag": bags("max", True),
    "cdist": lambda h: torch.cdist(h, h),
    "grid_sample": lambda h: F.grid_sample(
        h[None, None], torch.stack([h, h.T], -1)[None].sin(), align_corners=True
    )[0, 0],
    "multi_margin_loss": lambda h: h * F.multi_margin_loss(h, IDS[:, 0], p=2),
    "checkpointed attention": lambda h: checkpoint(attention, h, use_reentrant=False),
}


@pytest.mark.parametrize("path", ["loop", None])
@pytest.mark.parametrize("name", ONCE_DIFFERENTIABLE)
def test_a_layer_that_torch_differentiates_once_has_the_exact_meta_gradient(name, path):
    maml, tasks = ro.MAML(Between(ONCE_DIFFERENTIABLE[name]), 0.1), random_tasks(20, query=4)
    first_order = plain(ro.MAML(maml.module, 0.1, first_order=True), path="loop")
    found = gradient(maml, lambda: plain(maml, path=path).meta_loss(tasks).backward())
    # A first-order pass runs on torch's own kernels.
    assert_is_derivative(maml, found, lambda: first_order.meta_loss(tasks))


@pytest.mark.parametrize("call", ["backward", "predict"])
@pytest.mark.parametrize("kind", ["own", "gbml"])
def test_a_loss_that_reads_the_prior_is_refused_every_time(l2l, kind, call):
    model = Between(torch.tanh)
    scale = l2l.optim.ModuleTransform(l2l.nn.Scale)
    learner = ro.MAML(model, 0.1) if kind == "own" else l2l.algorithms.GBML(model, scale)
    robust = plain(learner, lambda out, y: F.cross_entropy(out, y) + model.last.weight.norm())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"last\.weight.*ModelLoss"):
            getattr(robust, call)(random_tasks(8))


def test_inputs_may_come_from_the_prior():
    model, tasks = Between(torch.tanh), random_tasks()
    robust = plain(ro.MAML(model, 0.1), path="loop")

    def loss():
        return robust.meta_loss(tasks.map_inputs(lambda x: x + model.first.weight[0]))

    assert_is_derivative(model, gradient(model, lambda: loss().backward()), loss)


def test_a_layer_in_a_plain_list_is_named_under_gbml(l2l):
    model = Between(lambda h: held[0](h))
    model.middle = nn.Linear(4, 4)
    held = [model.middle]
    gbml = l2l.algorithms.GBML(model, l2l.optim.ModuleTransform(l2l.nn.Scale))
    with pytest.raises(RuntimeError, match=r"middle\.weight.*plain list"):
        plain(gbml).backward(random_tasks())


@pytest.mark.parametrize("path", ["loop", "stacked"])
def test_a_frozen_parameter_adapts_if_it_is_named(path):
    model, tasks = Between(torch.sin), random_tasks()
    robust = plain(ro.MAML(model, 0.5, adapted=["first.bias"]), path=path)
    robust.backward(tasks)
    expected = robust.predict(tasks), model.last.weight.grad
    model.zero_grad()
    model.first.bias.requires_grad_(False)
    robust.backward(tasks)
    close((robust.predict(tasks), model.last.weight.grad), expected)
    assert model.first.bias.grad is None


def test_adapting_nothing_is_refused():
    model = Between(torch.sin)
    model.last.requires_grad_(False)
    with pytest.raises(ValueError, match="frozen"):
        plain(ro.MAML(model, 0.5, adapted=["last"])).backward(random_tasks())


@pytest.mark.parametrize("path", ["loop", None])
@pytest.mark.parametrize("optimizer", [None, torch.optim.Adagrad])
def test_a_compiled_model_adapts(optimizer, path):
    model, tasks, found = Between(torch.tanh), random_tasks(8), []
    for each in model, torch.compile(model, backend="eager"):
        robust = plain(ro.Reptile(each, 0.1, optimizer=optimizer), path=path)
        found.append(gradient(model, lambda robust=robust: robust.backward(tasks)))
    close(*found)


def test_an_inner_optimizer_under_autocast_sees_its_own_steps():
    model, tasks = Between(torch.tanh).float(), random_tasks().map_inputs(torch.Tensor.float)
    robust, found = plain(ro.Reptile(model, 0.3, optimizer=torch.optim.Adagrad), steps=6), []
    for is_cast in False, True:
        with torch.autocast("cpu", enabled=is_cast):
            found.append(gradient(model, lambda: robust.backward(tasks)))
    assert (found[0] - found[1]).norm() < 0.2 * found[0].norm()


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("cloning", [None, False, True])
@pytest.mark.parametrize("adapting", [None, False, True])
@pytest.mark.parametrize("kind", ["MAML", "GBML"])
def test_first_order_means_what_it_does_in_learn2learn(l2l, kind, adapting, cloning, flag):
    scale = [l2l.optim.ModuleTransform(l2l.nn.Scale)] * (kind == "GBML")
    learner = getattr(l2l.algorithms, kind)(Between(torch.tanh), *scale, lr=0.5, first_order=flag)
    x, y, query_x, query_y = next(iter(random_tasks()))

    def run(prior):
        clone = prior.clone(first_order=cloning, allow_unused=True, allow_nograd=True)
        clone.adapt(F.cross_entropy(clone(x), y), first_order=adapting)
        clone.adapt(F.cross_entropy(clone(x), y))
        F.cross_entropy(clone(query_x), query_y).backward()

    twin = copy.deepcopy(learner)
    close(gradient(learner, lambda: run(plain(learner))), gradient(twin, lambda: run(twin)))
