"""Models that a batched path could get wrong in silence, held to answers found without it."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as global_hooks
from torch.utils.checkpoint import checkpoint

import robustopt as ro
from by_hand import ByHand, state
from reference import close, gradient, loop_loss, random_tasks

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:Full backward hook is firing"),
]

LR, STEPS = 0.3, 2


def adapter(learner, loss=F.cross_entropy, steps=STEPS, **settings):
    settings = {"adversary": None, "query_adversary": None, **settings}
    return ro.AdversarialAdapter(learner, loss, steps=steps, **settings)


def pair(model, loss=F.cross_entropy, adapted="", **settings):
    """Return an adapter and the reference, on the same model."""
    maml = ro.MAML(model, LR, adapted=[adapted] if adapted else None)
    return adapter(maml, loss, **settings), ByHand(model, LR, loss, STEPS, adapted)


def meta_gradient(module, method, tasks):
    return gradient(module, lambda: method.backward(tasks))


def assert_exact(robust, by_hand, tasks):
    """Compare gradients and predictions, and return the right gradient."""
    expected = meta_gradient(by_hand.model, by_hand, tasks)
    close(meta_gradient(by_hand.model, robust, tasks), expected)
    close(robust.predict(tasks), by_hand.predict(tasks))
    return expected


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.first, self.head = nn.Linear(30, 4), nn.Linear(4, 2)
        self.middle = nn.Tanh() if middle is None else middle

    def forward(self, x):
        return self.head(self.middle(self.first(x)))


def chain(middle=None):
    return nn.Sequential(*(getattr(Net(middle), name) for name in ("first", "middle", "head")))


def layers(model):
    return (
        list(model) if isinstance(model, nn.Sequential) else [model.first, model.middle, model.head]
    )


written_either_way = pytest.mark.parametrize("build", [Net, chain])


# Operations that differ under vmap


def token_tasks():
    return random_tasks(shape=(3,)).map_inputs(lambda x: torch.randint(5, x.shape))


def embedded(**settings):
    return nn.Sequential(nn.Embedding(5, 4, **settings), nn.Flatten(), nn.Linear(12, 2))


@pytest.mark.parametrize("path", [None, "loop", "stacked"])
def test_the_padding_row_of_an_embedding_adapts_in_no_task(path):
    model = nn.Embedding.from_pretrained(torch.tensor([[0.0], [1.0]]), False, padding_idx=0)
    x, y = torch.tensor([0, 1]).repeat(3, 1), torch.ones(3, 2, 1)
    robust = adapter(ro.MAML(model, 0.5), F.mse_loss, steps=1, path=path)

    outputs = robust.predict(ro.Tasks(x, y, x, y))

    assert outputs[..., 0].T.tolist() == [[0, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("padding_idx", [0, 2, -1])
def test_an_embedding_with_padding_is_exact_when_batched(padding_idx):
    assert_exact(*pair(embedded(padding_idx=padding_idx), path="stacked"), token_tasks())


@pytest.mark.parametrize(
    "build",
    [
        partial(embedded, scale_grad_by_freq=True),
        partial(embedded, max_norm=0.5),
        partial(embedded, max_norm=0.5, padding_idx=1),
    ],
    ids=["scale_grad_by_freq", "max_norm", "max_norm and padding"],
)
def test_an_embedding_with_other_options_predicts_as_each_task_alone(build):
    (robust, by_hand), tasks = pair(build()), token_tasks()
    close(robust.predict(tasks), by_hand.predict(tasks))


def test_a_frozen_embedding_scales_no_gradient_by_the_frequencies_of_other_tasks():
    assert_exact(*pair(embedded(scale_grad_by_freq=True), adapted="2"), token_tasks())


@pytest.mark.parametrize("path", [None, "loop"])
@pytest.mark.parametrize("role", ["adapted", "meta-learned", "frozen"])
def test_max_norm_leaves_the_prior_alone_in_predict(role, path):
    model, tasks = embedded(max_norm=0.5), token_tasks()
    model[0].requires_grad_(role != "frozen")
    robust, by_hand = pair(model, adapted="2" if role == "meta-learned" else "", path=path)
    before, expected = state(model), by_hand.predict(tasks)

    outputs = robust.predict(tasks)

    assert_same_state(state(model), before)
    close(outputs, expected)


@pytest.mark.parametrize(
    "settings",
    [{"weight": [1.0, 3.0]}, {"ignore_index": 1}, {"label_smoothing": 0.2}],
    ids=lambda settings: next(iter(settings)),
)
def test_a_loss_weighs_the_samples_of_each_task_alone(settings):
    settings = {k: torch.tensor(v) if k == "weight" else v for k, v in settings.items()}
    tasks = random_tasks()
    tasks.support_y[0, 1] = tasks.query_y[:, 0] = 0
    assert_exact(*pair(Net(), nn.CrossEntropyLoss(**settings)), tasks)


# Hooks


def doubled_output(_module, _inputs, output):
    return 2 * output


def doubled_inputs(_module, inputs):
    return (2 * inputs[0], *inputs[1:])


def reversed_slopes(_module, slopes, *_):
    return tuple(None if slope is None else -slope for slope in slopes)


def only_for(kind, hook):
    return lambda module, *rest: hook(module, *rest) if isinstance(module, kind) else None


def hook_on_output(_module, _inputs, output):
    if output.requires_grad:
        output.register_hook(torch.neg)


MODULE_HOOKS = {
    "forward": lambda layer: layer.register_forward_hook(doubled_output),
    "forward, with keywords": lambda layer: layer.register_forward_hook(
        lambda _module, _inputs, _keywords, output: 2 * output, with_kwargs=True
    ),
    "forward pre": lambda layer: layer.register_forward_pre_hook(doubled_inputs),
    "backward": lambda layer: layer.register_full_backward_hook(reversed_slopes),
    "backward pre": lambda layer: layer.register_full_backward_pre_hook(reversed_slopes),
    "tensor": lambda layer: layer.register_forward_hook(hook_on_output),
}

GLOBAL_HOOKS = {
    "global forward": lambda layer: global_hooks.register_module_forward_hook(
        only_for(type(layer), doubled_output)
    ),
    "global forward pre": lambda layer: global_hooks.register_module_forward_pre_hook(
        only_for(type(layer), doubled_inputs)
    ),
    "global backward": lambda layer: global_hooks.register_module_full_backward_hook(
        only_for(type(layer), reversed_slopes)
    ),
    "global backward pre": lambda layer: global_hooks.register_module_full_backward_pre_hook(
        only_for(type(layer), reversed_slopes)
    ),
}

HOOKS = MODULE_HOOKS | GLOBAL_HOOKS


@pytest.fixture(autouse=True)
def _forget_global_backward_hooks(monkeypatch):
    """torch remembers which sort of global backward hook it has seen, also after its removal."""
    monkeypatch.setattr(global_hooks, "_global_is_full_backward_hook", None)


def test_gradient_reversal_by_a_backward_hook_turns_the_inner_step_uphill():
    model, one = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Identity()), torch.ones(3, 1, 1)
    nn.init.ones_(model[0].weight)
    model[1].register_full_backward_hook(reversed_slopes)
    robust = adapter(ro.MAML(model, 0.1), F.mse_loss, steps=1)

    close(robust.predict(ro.Tasks(one, 0 * one, one, 0 * one)), 1.2 * one)


@written_either_way
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_counts(kind, build):
    model = build()
    with HOOKS[kind](layers(model)[1]):
        assert_exact(*pair(model), random_tasks())


@written_either_way
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_counts_from_the_call_after_it_is_added_until_it_is_removed(kind, build):
    model, tasks = build(), random_tasks()
    robust, by_hand = pair(model)
    plain = assert_exact(robust, by_hand, tasks)

    with HOOKS[kind](layers(model)[1]):
        hooked = assert_exact(robust, by_hand, tasks)

    assert not torch.allclose(hooked, plain)
    close(meta_gradient(model, robust, tasks), plain)
    assert robust.explain(tasks).kind != "loop"


@written_either_way
@pytest.mark.parametrize("place", ["model", "first layer", "head"])
def test_a_hook_counts_wherever_it_sits(place, build):
    model = build()
    first, _, head = layers(model)
    hooked = {"model": model, "first layer": first, "head": head}[place]
    hooked.register_forward_hook(doubled_output)
    hooked.register_forward_pre_hook(doubled_inputs)
    assert_exact(*pair(model), random_tasks())


@pytest.mark.parametrize("path", ["stacked", "span"])
@pytest.mark.parametrize("kind", HOOKS)
def test_a_batched_path_refuses_a_hooked_model(kind, path):
    model, refusal = Net(), f"path='{path}' is not possible here: .*hook"
    with HOOKS[kind](model.middle), pytest.raises(ValueError, match=refusal):
        adapter(ro.MAML(model, LR), path=path).backward(random_tasks())


@written_either_way
@pytest.mark.parametrize("kind", ["forward", "forward pre", "backward", "global forward"])
def test_a_hook_on_the_loss_counts(kind, build):
    loss, tasks = nn.CrossEntropyLoss(), random_tasks()
    robust, by_hand = pair(build(), loss)
    plain = assert_exact(robust, by_hand, tasks)

    with HOOKS[kind](loss):
        assert not torch.allclose(assert_exact(robust, by_hand, tasks), plain)


@written_either_way
def test_a_hook_on_a_parameter_changes_its_meta_gradient_and_no_inner_step(build):
    model, tasks = build(), random_tasks()
    (robust, by_hand), weight = pair(model), layers(model)[0].weight
    expected = assert_exact(robust, by_hand, tasks)
    expected[: weight.numel()] *= -2

    weight.register_hook(lambda slope: -2 * slope)

    close(meta_gradient(model, robust, tasks), expected)


@written_either_way
def test_a_hook_after_accumulation_sees_the_whole_meta_gradient(build):
    model, tasks, seen = build(), random_tasks(), []
    (robust, by_hand), weight = pair(model), layers(model)[0].weight
    expected = meta_gradient(model, by_hand, tasks)[: weight.numel()]
    weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))

    robust.backward(tasks)

    close(seen[-1].flatten(), expected)


# Functions with a derivative of their own


def reversal(forward):
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(_context, x):
            return forward(x)

        @staticmethod
        def backward(_context, slope):
            return -slope

    return lambda x: Reversal.apply(x).tanh()


def reversed_by_hook(x):
    x = x.tanh()
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


REVERSALS = {
    "returns its input": reversal(lambda x: x),
    "returns a view": reversal(lambda x: x.view_as(x)),
    "returns a copy": reversal(torch.clone),
    "hooks a tensor": reversed_by_hook,
}


@written_either_way
@pytest.mark.parametrize("kind", REVERSALS)
def test_a_reversed_gradient_stays_reversed(kind, build):
    assert_exact(*pair(build(Apply(REVERSALS[kind]))), random_tasks())


@pytest.mark.parametrize("kind", REVERSALS)
def test_a_reversal_in_a_body_that_does_not_adapt_reaches_the_meta_gradient(kind):
    assert_exact(*pair(Net(Apply(REVERSALS[kind])), adapted="head"), random_tasks())


@pytest.mark.parametrize("kind", REVERSALS)
def test_a_reversal_in_the_loss_counts(kind):
    def loss(outputs, y):
        return F.cross_entropy(REVERSALS[kind](outputs), y)

    assert_exact(*pair(Net(), loss), random_tasks())


def test_a_straight_through_estimator_is_exact_when_batched():
    rounded = Apply(lambda x: x + (x.round() - x).detach())
    assert_exact(*pair(Net(rounded), path="stacked"), random_tasks())


# Activation checkpointing


class Twice(nn.Module):
    def __init__(self, width, checkpointed=True):
        super().__init__()
        self.layer, self.checkpointed = nn.Linear(width, width, bias=False), checkpointed

    def forward(self, x):
        return checkpoint(self.both, x, use_reentrant=False) if self.checkpointed else self.both(x)

    def both(self, x):
        return self.layer(self.layer(x))


class Subclass(ro.MAML):
    def adapt(self, loss):
        super().adapt(loss)


def in_a_batch(learner, tasks, loss, steps, **settings):
    adapter(learner, loss, steps, **settings).backward(tasks)


def in_own_loop(learner, tasks, loss, steps, **settings):
    robust = adapter(learner, loss, steps, **settings)
    for support_x, support_y, x, y in tasks:
        (robust.clone().adapt_to(support_x, support_y).meta_loss(x, y) / len(tasks)).backward()


def unwrapped(learner, tasks, loss, steps):
    loop_loss(learner, tasks, steps, loss=loss).backward()


USES = {"batch": in_a_batch, "loop": partial(in_a_batch, path="loop"), "own loop": in_own_loop}


@pytest.mark.parametrize("learner", [ro.MAML, Subclass])
@pytest.mark.parametrize("use", [*USES, "unwrapped"])
def test_a_checkpointed_weight_has_the_meta_gradient_of_algebra(use, learner):
    """With ``L = w^4``, it is ``4 * 0.6^3 * (1 - 0.1 * 12)``."""
    model, one = Twice(1), torch.ones(3, 1, 1)
    nn.init.ones_(model.layer.weight)

    USES.get(use, unwrapped)(
        learner(model, 0.1), ro.Tasks(one, 0 * one, one, 0 * one), F.mse_loss, 1
    )

    close(model.layer.weight.grad.item(), -0.1728)


def checkpointed_and_plain(wrap):
    learner = wrap(Net(nn.Sequential(nn.Tanh(), Twice(4), nn.Tanh())))
    plain = copy.deepcopy(learner)
    plain.module.middle[1].checkpointed = False
    return learner, plain


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", ["MAML", "first-order MAML", "MetaSGD", "GBML"])
def test_checkpointing_changes_no_gradient_of_a_learn2learn_learner(l2l, kind, use):
    curvature = l2l.optim.transforms.MetaCurvatureTransform
    wrap = {
        "MAML": partial(l2l.algorithms.MAML, lr=LR),
        "first-order MAML": partial(l2l.algorithms.MAML, lr=LR, first_order=True),
        "MetaSGD": partial(l2l.algorithms.MetaSGD, lr=LR),
        "GBML": partial(l2l.algorithms.GBML, transform=curvature, lr=LR),
    }[kind]
    (learner, plain), job = checkpointed_and_plain(wrap), (random_tasks(), F.cross_entropy, STEPS)

    close(
        gradient(learner, lambda: USES[use](learner, *job)),
        gradient(plain, lambda: unwrapped(plain, *job)),
    )


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("site", [{}, {"attack_layer": "first"}, {"inner_radius": 0.05}], ids=str)
def test_checkpointing_changes_no_attacked_gradient(site, use):
    learner, plain = checkpointed_and_plain(partial(ro.MAML, lr=LR))
    job = random_tasks(), F.cross_entropy, STEPS
    attacks = {"adversary": ro.NormBall(), "query_adversary": ro.NormBall(), **site}

    close(
        gradient(learner, lambda: USES[use](learner, *job, **attacks)),
        gradient(plain, lambda: USES["loop"](plain, *job, **attacks)),
    )


def test_checkpointing_changes_no_prediction():
    (learner, plain), tasks = checkpointed_and_plain(partial(ro.MAML, lr=LR)), random_tasks()
    close(adapter(learner).predict(tasks), ByHand(plain.module, LR, steps=STEPS).predict(tasks))


# State, branches and chance


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.rand(4) + 0.5)

    def forward(self, x):
        return (self.scale * x).tanh()


def assert_same_training(model, tasks, calls=2, **settings):
    """Compare the gradients and the buffers with those of a copy trained by hand."""
    twin = copy.deepcopy(model)
    robust, by_hand = adapter(ro.MAML(model, LR), **settings), ByHand(twin, LR, steps=STEPS)
    for _ in range(calls):
        close(meta_gradient(model, robust, tasks), meta_gradient(twin, by_hand, tasks))
        close(state(model), state(twin))
    before = state(model)
    robust.predict(tasks)
    assert_same_state(state(model), before)


@pytest.mark.parametrize(("momentum", "path"), [(0.1, "loop"), (0.1, "stacked"), (None, None)])
def test_batch_norm_tracks_the_tasks_in_their_order(momentum, path):
    assert_same_training(Net(nn.BatchNorm1d(4, momentum=momentum)), random_tasks(), path=path)


def test_spectral_norm_iterates_once_for_each_pass():
    middle = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    assert_same_training(Net(middle), random_tasks())


def test_explain_leaves_no_trace():
    model = Net(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()))
    robust, tasks = adapter(ro.MAML(model, LR)), random_tasks()
    before, generator = state(model), torch.get_rng_state()

    assert robust.explain(tasks).kind != "loop"

    assert_same_state(state(model), before)
    assert_same_state(torch.get_rng_state(), generator)


BRANCHES = {
    "bool": lambda x: x.tanh() if x.sum() > 0 else x.sin(),
    "item": lambda x: x / x.abs().max().item(),
    "tolist": lambda x: x * x[0].tolist()[0],
    "numpy": lambda x: x * float(np.sign(x.detach().numpy().sum())),
    "mask": lambda x: x - x[x > 0].sum() / 10,
}


@pytest.mark.parametrize("adapted", ["", "head"])
@pytest.mark.parametrize("kind", BRANCHES)
def test_each_task_takes_its_own_branch(kind, adapted):
    assert_exact(*pair(Net(Apply(BRANCHES[kind])), adapted=adapted), random_tasks(tasks=6))


NOISES = {
    "dropout": (lambda x: F.dropout(x.repeat(1, 16)).view(len(x), 16, -1).mean(1), "stacked"),
    "torch": (lambda x: x + torch.randn(x.shape), None),
    "Python": (lambda x: x + random.random(), None),
    "NumPy": (lambda x: x + np.random.rand(), None),
}


@pytest.mark.parametrize("adapted", [None, ["head"]], ids=str)
@pytest.mark.parametrize("kind", NOISES)
def test_each_task_and_each_call_draws_its_own_noise(kind, adapted):
    (noise, path), tasks = NOISES[kind], ro.Tasks.cat(3 * [random_tasks(tasks=1)])
    robust = adapter(ro.MAML(Net(Apply(noise)), LR, adapted=adapted), path=path)

    outputs = torch.cat([robust.predict(tasks), robust.predict(tasks)])

    assert torch.pdist(outputs.flatten(1)).min() > 1e-6


@written_either_way
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, TypeError])
def test_an_error_on_a_batched_path_surfaces_and_does_not_change_the_path(error, build):
    errors, tasks = [], random_tasks()

    def adversary(_gradient, x):
        if errors:
            raise errors.pop()
        return torch.zeros_like(x)

    robust = adapter(ro.MAML(build(), LR), adversary=adversary)
    errors.append(error("only once"))

    with pytest.raises(error, match="only once"):
        robust.backward(tasks)
    assert robust.explain(tasks).kind != "loop"


# compile=True


@pytest.fixture
def quick_compile(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    yield
    torch.compiler.reset()


def loaded(model, assign):
    model.load_state_dict({k: 1.5 * v for k, v in state(model).items()}, assign=assign)


CHANGES = {
    "a buffer, in place": lambda model: model.middle.scale.mul_(2),
    "a buffer, replaced": lambda model: setattr(model.middle, "scale", torch.rand(4)),
    "a parameter, replaced": lambda model: setattr(model.head, "bias", nn.Parameter(torch.rand(2))),
    "a layer, replaced": lambda model: setattr(model, "middle", nn.Sigmoid()),
    "a state, loaded": partial(loaded, assign=False),
    "a state, assigned": partial(loaded, assign=True),
}


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_the_gradient_follows_a_change_between_calls(change, compiled):
    model, tasks = Net(Scaled()), random_tasks()
    robust, by_hand = pair(model, compile=compiled)
    before = assert_exact(robust, by_hand, tasks)

    CHANGES[change](model)

    assert not torch.allclose(assert_exact(robust, by_hand, tasks), before)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, outputs, y):
        return F.cross_entropy(outputs / self.temperature, y)


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("held_by", ["module", "closure"])
def test_a_parameter_inside_the_loss_gets_its_gradient(held_by, compiled):
    model, tempered, tasks = Net(), Tempered(), random_tasks()
    loss = tempered if held_by == "module" else lambda outputs, y: tempered(outputs, y)
    (robust, by_hand), both = pair(model, loss, compile=compiled), nn.ModuleList([model, tempered])

    for _ in range(2):
        expected = meta_gradient(both, by_hand, tasks)
        assert expected[-1].abs() > 1e-6
        close(meta_gradient(both, robust, tasks), expected)
        tempered.temperature.data.mul_(2)


@pytest.mark.usefixtures("quick_compile")
def test_a_compiled_gradient_follows_the_class_weights_of_the_loss():
    loss, tasks = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0])), random_tasks()
    robust, by_hand = pair(Net(), loss, compile=True)
    before = assert_exact(robust, by_hand, tasks)

    loss.weight = torch.tensor([3.0, 1.0])

    assert not torch.allclose(assert_exact(robust, by_hand, tasks), before)


@pytest.mark.usefixtures("quick_compile")
def test_a_compiled_batch_norm_tracks_each_call_once():
    assert_same_training(Net(nn.BatchNorm1d(4)), random_tasks(), compile=True)
