from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import robustopt as ro
from reference import close, gradient, l2_ball, loop_loss, random_tasks, slope, wasserstein

pytestmark = pytest.mark.usefixtures("float64")
PAPER = {"adversary": ro.Wasserstein(), "query_adversary": None}
PATHS = ["loop", "stacked", "span"]
ATTACKS = {
    "none": (None, None),
    "wasserstein": (ro.Wasserstein(), wasserstein),
    "ball": (ro.NormBall(), l2_ball),
}


def perceptron():
    return nn.Sequential(nn.Linear(30, 5), nn.Tanh(), nn.Linear(5, 2))


def degenerate(tasks, how):
    x = tasks.support_x.clone()
    if how == "duplicate":
        x[:, 1:3] = x[:, :1]
    elif how == "zero":
        x[0, 0] = x[1] = 0
    return replace(tasks, support_x=x)


@pytest.mark.parametrize("samples", ["ordinary", "duplicate", "zero"])
@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_meta_gradient_equals_a_learn2learn_loop(l2l, path, first_order, attack, samples):
    adversary, by_hand = ATTACKS[attack]
    maml = l2l.algorithms.MAML(perceptron(), lr=0.3, first_order=first_order)
    tasks = degenerate(random_tasks(), samples)
    if samples == "zero" and attack == "wasserstein":
        tasks.support_x[1, 0] = 1  # The reference divides by the longest sample's length.
    expected = gradient(maml, lambda: loop_loss(maml, tasks, 3, by_hand).backward())

    for learner in maml, ro.MAML(maml.module, 0.3, first_order):
        robust = ro.AdversarialAdapter(
            learner, F.cross_entropy, steps=3, adversary=adversary, query_adversary=None, path=path
        )
        close(gradient(maml, lambda robust=robust: robust.backward(tasks)), expected)


@pytest.mark.parametrize("path", PATHS)
def test_prior_and_adversarial_weights_follow_equation_6(l2l, path):
    maml, tasks = l2l.algorithms.MAML(perceptron(), lr=0.3), random_tasks()
    robust = ro.AdversarialAdapter(
        maml, F.cross_entropy, steps=3, prior_weight=0.4, adversarial_weight=0.6, path=path, **PAPER
    )
    expected = gradient(maml, lambda: loop_loss(maml, tasks, 3, wasserstein, 0.4, 0.6).backward())
    close(gradient(maml, lambda: robust.backward(tasks)), expected)


@given(
    layers=st.lists(
        st.sampled_from([nn.ReLU, nn.GELU, nn.Sigmoid, nn.LeakyReLU, nn.Softplus]), max_size=2
    ),
    bias=st.booleans(),
    loss=st.sampled_from([F.cross_entropy, nn.CrossEntropyLoss(label_smoothing=0.1)]),
    settings=st.fixed_dictionaries(
        {
            "steps": st.integers(0, 3),
            "adversary": st.sampled_from(
                [None, ro.Wasserstein(), ro.NormBall(), ro.GradientStep()]
            ),
            "query_adversary": st.sampled_from(
                [None, ro.Wasserstein(), ro.NormBall(), ro.GradientStep()]
            ),
            "inner_radius": st.sampled_from([0, 0.1]),
        }
    ),
)
def test_all_learners_agree_on_any_perceptron(layers, bias, loss, settings):
    with ro.seeded(1):
        hidden = [part for layer in layers for part in (layer(), nn.Linear(4, 4, bias))]
        maml = ro.MAML(nn.Sequential(nn.Linear(30, 4, bias), *hidden), 0.2)
        tasks = random_tasks(ways=4)
    adapters = [ro.AdversarialAdapter(maml, loss, path=path, **settings) for path in PATHS]
    loop, *others = [gradient(maml, lambda a=a: a.backward(tasks)) for a in adapters]
    for other, adapter in zip(others, adapters[1:], strict=True):
        close(other, loop)
        close(adapter.predict(tasks), adapters[0].predict(tasks))


@pytest.mark.parametrize("path", PATHS)
def test_padding_changes_nothing(path):
    maml = ro.MAML(perceptron(), 0.3)
    unequal = [next(iter(random_tasks(1, s, q))) for s, q in [(2, 5), (6, 3), (3, 3)]]
    padded = ro.Tasks.pad(unequal)
    padded.support_x[~padded.support_mask] = torch.nan
    robust = ro.AdversarialAdapter(maml, F.cross_entropy, steps=2, path=path, **PAPER)

    expected = gradient(maml, lambda: loop_loss(maml, unequal, 2, wasserstein).backward())
    close(gradient(maml, lambda: robust.backward(padded)), expected)
    assert not robust.predict(padded)[~padded.query_mask].any()


def test_own_loop_equals_the_batched_call():
    maml, tasks = ro.MAML(perceptron(), 0.3), random_tasks()
    robust = ro.AdversarialAdapter(maml, F.cross_entropy, steps=2)

    def own_loop():
        for support_x, support_y, query_x, query_y in tasks:
            learner = robust.clone()
            learner.adapt_to(support_x, support_y)
            (learner.meta_loss(query_x, query_y) / len(tasks)).backward()

    close(gradient(maml, own_loop), gradient(maml, lambda: robust.backward(tasks)))


def test_chunks_of_tasks_add_up_to_the_whole_batch():
    maml, tasks = ro.MAML(perceptron(), 0.3), random_tasks(5)
    robust = ro.AdversarialAdapter(maml, F.cross_entropy)
    chunks = tasks[:2], tasks[2:]
    parts = gradient(maml, lambda: [robust.backward(c, weight=len(c) / 5) for c in chunks])
    close(parts, gradient(maml, lambda: robust.backward(tasks)))


@pytest.mark.parametrize("path", PATHS)
def test_runs_in_one_batch_are_independent(path):
    runs, tasks = ro.Runs(ro.MAML(perceptron(), lr) for lr in (0.1, 0.3)), random_tasks(6)
    together = ro.AdversarialAdapter(runs, F.cross_entropy, steps=2, path=path, **PAPER)
    alone = [
        gradient(run, lambda run=run, own=own: loop_loss(run, own, 2, wasserstein).backward())
        for run, own in zip(runs, (tasks[:3], tasks[3:]), strict=True)
    ]
    close(gradient(runs, lambda: together.backward(tasks)), torch.cat(alone))


@pytest.mark.parametrize(
    ("model", "adversary", "kind", "reason"),
    [
        (lambda: nn.Linear(30, 2), ro.Wasserstein(), "span", "wide inputs"),
        (perceptron, ro.NormBall(), "span", "wide inputs"),
        (perceptron, ro.NormBall(norm=torch.inf), "stacked", "leaves the span"),
        (
            lambda: nn.Sequential(nn.Dropout(), nn.Linear(30, 2)),
            None,
            "stacked",
            "first linear layer",
        ),
        (lambda: nn.utils.spectral_norm(nn.Linear(30, 2)), None, "loop", "has a hook"),
    ],
)
def test_the_learner_is_chosen_and_explained(model, adversary, kind, reason):
    robust = ro.AdversarialAdapter(ro.MAML(model(), 0.1), F.cross_entropy, adversary=adversary)
    path = robust.explain(random_tasks())
    assert path.kind == kind
    assert reason in path.reason


def test_a_bare_adapt_points_to_adapt_to():
    learner = ro.AdversarialAdapter(ro.MAML(perceptron(), 0.1), F.cross_entropy).clone()
    with pytest.raises(TypeError, match="adapt_to"):
        learner.adapt(torch.zeros(()))


@pytest.mark.parametrize("path", PATHS)
def test_nan_features_and_divergence_name_their_cause(path):
    tasks = random_tasks()
    wild = ro.MAML(nn.Sequential(nn.Linear(30, 5), nn.Linear(5, 2)), 1e30)
    with pytest.raises(FloatingPointError, match="Adaptation diverged"):
        ro.AdversarialAdapter(wild, F.cross_entropy, steps=40, path=path).backward(tasks)
    tasks.query_x[1, 2, 3] = torch.nan
    robust = ro.AdversarialAdapter(ro.MAML(perceptron(), 0.1), F.cross_entropy, path=path)
    with pytest.raises(ValueError, match="query_x of task 1 holds NaN"):
        robust.predict(tasks)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_adaptation_at_test_time_builds_no_graph_and_leaves_the_prior_alone(context):
    model = nn.Sequential(nn.Linear(30, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    robust = ro.AdversarialAdapter(ro.MAML(model, 0.1), F.cross_entropy, steps=100)
    with context():
        tasks = random_tasks(1)
        x, y, query_x, _ = next(iter(tasks))
        learner = robust.clone().adapt_to(x, y)
        assert F.cross_entropy(learner(x), y) < 0.05
        close(learner(query_x), robust.predict(tasks)[0])
        assert not robust.meta_loss(tasks).requires_grad
    assert all(weight.grad_fn is None for weight in learner.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_inner_sharpness_takes_each_gradient_uphill():
    model, tasks = nn.Linear(30, 2, bias=False), random_tasks(1)
    x, y, query_x, _ = next(iter(tasks))

    def inner(weight):
        return torch.func.grad(lambda w: F.cross_entropy(x @ w.T, y))(weight)

    start = model.weight.detach()
    adapted = start - 0.3 * inner(start + 0.5 * inner(start) / inner(start).norm())
    robust = ro.AdversarialAdapter(
        ro.MAML(model, 0.3), F.cross_entropy, adversary=None, inner_radius=0.5
    )
    close(robust.predict(tasks)[0], query_x @ adapted.T)


def test_the_span_learner_stays_accurate_in_float32_on_degenerate_samples():
    model, tasks = perceptron(), degenerate(random_tasks(), "duplicate")
    model[0].weight.data[1:] = model[0].weight.data[0]
    robust = ro.AdversarialAdapter(ro.MAML(model, 0.3), F.cross_entropy, steps=3, path="span")
    exact = gradient(model, lambda: robust.backward(tasks))
    model.float()
    rounded = gradient(model, lambda: robust.backward(tasks.map_inputs(torch.Tensor.float)))
    assert (rounded - exact).norm() < 1e-4 * exact.norm()


def default_by_hand(model, x, y, support):
    nearest = (torch.cdist(support, support) + 1e9 * torch.eye(len(support))).amin(1).mean()
    return F.normalize(slope(model, x, y)) * (0.04 * x.norm(dim=1, keepdim=True)).clamp(
        max=nearest / 8
    )


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("path", PATHS)
def test_the_default_attacks_support_and_queries_by_a_step_of_set_length(l2l, path, offset):
    maml = l2l.algorithms.MAML(perceptron(), 0.1)
    unequal = [
        next(iter(random_tasks(1, s, q).map_inputs(lambda x: x + offset)))
        for s, q in [(2, 5), (6, 3), (3, 3)]
    ]

    def by_hand():
        for x, y, query_x, query_y in unequal:
            clone = maml.clone()
            clone.adapt(F.cross_entropy(clone(x), y))
            clone.adapt(F.cross_entropy(clone(x + default_by_hand(clone, x, y, x)), y))
            both = query_x, query_x + default_by_hand(clone, query_x, query_y, x)
            (sum(F.cross_entropy(clone(each), query_y) for each in both) / 6).backward()

    robust = ro.AdversarialAdapter(maml, F.cross_entropy, path=path)
    close(gradient(maml, lambda: robust.backward(ro.Tasks.pad(unequal))), gradient(maml, by_hand))


@pytest.mark.parametrize(
    "loss", [F.cross_entropy, lambda out, y: F.nll_loss(out.log_softmax(1), y)]
)
@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
@pytest.mark.parametrize("margin", [1, 30, 1000])
@pytest.mark.parametrize("path", ["loop", "stacked"])
def test_the_default_step_fades_neither_with_confidence_nor_with_scale(path, margin, scale, loss):
    model = nn.Linear(2, 2, bias=False).float()
    model.weight.data = torch.tensor([[1.0, 0], [-1, 0]]).float() * margin / scale
    x, y = scale * torch.tensor([[[1.0, 0], [-1, 0]]]).float(), torch.tensor([[0, 1]])
    robust = ro.AdversarialAdapter(ro.MAML(model, 0), loss, path=path)
    outputs = robust.predict(ro.Tasks(x, y, x, y), attack=robust.adversary)
    torch.testing.assert_close(outputs[0, :, 0], torch.tensor([0.96, -0.96]).float() * margin)


def test_without_an_adversary_the_queries_are_left_alone_too(l2l):
    maml, tasks = l2l.algorithms.MAML(perceptron(), 0.3), random_tasks()
    close(
        ro.AdversarialAdapter(maml, F.cross_entropy, adversary=None).meta_loss(tasks),
        loop_loss(maml, tasks, 1),
    )
