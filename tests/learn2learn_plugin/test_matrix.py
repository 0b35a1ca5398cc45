"""Every learner on every kind of model."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.nn.utils import parameters_to_vector as vector

import robustopt as ro
import zoo
from reference import assert_is_derivative, close, gradient, loop_loss, random_tasks, run

pytestmark = pytest.mark.usefixtures("float64")


def subclass(l2l, model):
    class Halved(l2l.algorithms.MAML):
        def clone(self):
            return Halved(l2l.clone_module(self.module), self.lr, self.first_order)

        def adapt(self, loss):
            super().adapt(loss / 2)

    return Halved(model, 0.2)


def gbml(l2l, model, transform):
    return l2l.algorithms.GBML(model, transform, lr=0.1, adapt_transform=False)


LEARNERS = {
    "MAML": lambda l2l, model: l2l.algorithms.MAML(model, 0.1),
    "first-order MAML": lambda l2l, model: l2l.algorithms.MAML(model, 0.1, first_order=True),
    "MetaSGD": lambda l2l, model: l2l.algorithms.MetaSGD(model, 0.1),
    "Meta-Curvature": lambda l2l, m: gbml(l2l, m, l2l.optim.transforms.MetaCurvatureTransform),
    "KFO": lambda l2l, m: gbml(l2l, m, l2l.optim.KroneckerTransform(l2l.nn.KroneckerLinear)),
    "subclass": subclass,
}


@pytest.mark.parametrize("kind", zoo.KINDS)
@pytest.mark.parametrize("name", LEARNERS)
def test_training_with_everything_off_equals_the_unwrapped_learner(l2l, name, kind):
    case = zoo.KINDS[kind]
    learner = LEARNERS[name](l2l, case.build())
    path = {"MetaSGD": case.path.replace("span", "stacked")}.get(name, case.path)
    path = path if "MAML" in name or name == "MetaSGD" else "loop"
    plain = ro.AdversarialAdapter(learner, case.loss, steps=2, adversary=None, path=path)
    if not case.l2l:
        tasks = case.tasks()
        slopes = gradient(learner, lambda: plain.backward(tasks))
        if name == "first-order MAML":
            close(slopes, first_order_by_hand(learner.module, tasks, case.loss))
        else:
            assert_is_derivative(learner, slopes, lambda: plain.meta_loss(tasks))
        return
    twin = copy.deepcopy(learner)
    ours = ro.SharpnessMetaOptimizer(torch.optim.SGD(learner.parameters(), 0.1), probability=0)
    theirs = torch.optim.SGD(twin.parameters(), 0.1)
    for _ in range(2):
        tasks = case.tasks()
        ours.step(lambda tasks=tasks: plain.backward(tasks))
        theirs.zero_grad()
        loop_loss(twin, tasks, 2, loss=case.loss).backward()
        theirs.step()
        close(learner.state_dict(), twin.state_dict())


def train_copy(model, task, loss, optimizer, steps=2):
    """Adapt a deep copy with an ordinary optimizer."""
    twin = copy.deepcopy(model)
    inner = optimizer(twin.parameters(), lr=0.1)
    for _ in range(steps):
        inner.zero_grad()
        loss(run(twin, task.support_x), task.support_y).backward()
        inner.step()
    return twin


def first_order_by_hand(model, tasks, loss):
    total = 0
    for task in tasks:
        twin = train_copy(model, task, loss, torch.optim.SGD)
        value = loss(run(twin, task.query_x), task.query_y)
        total = total + gradient(twin, value.backward)
    return total / len(tasks)


@pytest.mark.parametrize("kind", zoo.KINDS)
@pytest.mark.parametrize("optimizer", [None, torch.optim.Adam])
def test_reptile_moves_the_prior_towards_trained_copies(optimizer, kind):
    case = zoo.KINDS[kind]
    model, tasks = case.build(), case.tasks()
    copies = [train_copy(model, t, case.loss, optimizer or torch.optim.SGD) for t in tasks]
    expected = vector(model.parameters()) - sum(vector(c.parameters()) for c in copies) / 3

    reptile, path = ro.Reptile(model, 0.1, optimizer=optimizer), "loop" if optimizer else case.path
    plain = ro.AdversarialAdapter(reptile, case.loss, steps=2, adversary=None, path=path)
    # Adam magnifies the rounding in a gradient that is zero in theory.
    torch.testing.assert_close(gradient(model, lambda: plain.backward(tasks)), expected)


@pytest.mark.parametrize("kind", zoo.KINDS)
def test_the_attack_acts_alike_on_the_chosen_learner_and_the_loop(kind):
    case = zoo.KINDS[kind]
    maml, tasks = ro.MAML(case.build(), 0.1), case.tasks()
    names = [(name, type(weight)) for name, weight in maml.named_parameters(remove_duplicate=False)]

    def meta_gradient(**settings):
        robust = ro.AdversarialAdapter(maml, case.loss, **settings)
        return gradient(maml, lambda: robust.backward(tasks))

    attacked = meta_gradient(path=case.path, **case.site)
    close(attacked, meta_gradient(path="loop", **case.site))
    assert not torch.allclose(attacked, meta_gradient(steps=2, adversary=None))
    many = ro.Tasks.cat([tasks] * 4)
    assert ro.AdversarialAdapter(maml, case.loss, adversary=None).explain(many).kind == case.path
    assert names == [(n, type(w)) for n, w in maml.named_parameters(remove_duplicate=False)]


@pytest.mark.parametrize("name", [*LEARNERS, "Reptile"])
def test_every_learner_trains_with_both_wrappers(l2l, name):
    model, tasks = zoo.KINDS["perceptron"].build(), random_tasks()
    tasks = ro.Tasks(tasks.support_x, tasks.support_y, tasks.support_x, tasks.support_y)
    reptile = ro.Reptile(model, 0.01, optimizer=torch.optim.Adam, carry_state=True)
    learner = reptile if name == "Reptile" else LEARNERS[name](l2l, model)
    robust = ro.AdversarialAdapter(learner, F.cross_entropy)
    adam = torch.optim.Adam(learner.parameters(), 0.02)
    optimizer = ro.SharpnessMetaOptimizer(adam, probability=0.5)

    def query_loss():
        return F.cross_entropy(robust.predict(tasks).mT, tasks.query_y)

    before = query_loss()
    for _ in range(15):
        optimizer.step(lambda: robust.backward(tasks))
    assert query_loss() < 0.7 * before


def test_reptile_carries_adam_between_tasks_as_learn2learns_example_does():
    model, tasks = zoo.KINDS["perceptron"].build(), random_tasks()
    state, expected = None, 0
    for x, y, _, _ in tasks:
        twin = copy.deepcopy(model)
        adam = torch.optim.Adam(twin.parameters(), lr=0.1)
        adam.load_state_dict(state or adam.state_dict())
        F.cross_entropy(twin(x), y).backward()
        adam.step()
        state = adam.state_dict()
        expected += (vector(model.parameters()) - vector(twin.parameters())) / 3

    reptile = ro.Reptile(model, 0.1, optimizer=torch.optim.Adam, carry_state=True)
    plain = ro.AdversarialAdapter(reptile, F.cross_entropy, adversary=None)
    plain.predict(tasks)
    close(gradient(model, lambda: plain.backward(tasks)), expected)


@pytest.mark.parametrize("style", ["adapted", "features outside"])
def test_anil_adapts_the_head_and_meta_learns_the_body(l2l, style):
    model, tasks = zoo.KINDS["perceptron"].build(), random_tasks()
    head = l2l.algorithms.MAML(model[2], 0.1)
    expected = gradient(model, lambda: loop_loss(head, tasks.map_inputs(model[:2]), 2).backward())

    learner = ro.MAML(model, 0.1, adapted=["2"]) if style == "adapted" else head
    for path in "stacked", "loop":
        batch = tasks if style == "adapted" else tasks.map_inputs(model[:2])
        plain = ro.AdversarialAdapter(learner, F.cross_entropy, steps=2, adversary=None, path=path)
        close(gradient(model, lambda plain=plain, batch=batch: plain.backward(batch)), expected)


def test_any_object_with_clone_and_adapt_works_unregistered():
    class Plain:
        def __init__(self, weight):
            self.weight = weight

        def __call__(self, x):
            return x @ self.weight.T

        def clone(self):
            return Plain(self.weight.clone())

        def adapt(self, loss):
            (slope,) = torch.autograd.grad(loss, self.weight, create_graph=True)
            self.weight = self.weight - 0.1 * slope

    model, tasks = nn.Linear(30, 2, bias=False), random_tasks()
    robust, known = (
        ro.AdversarialAdapter(learner, F.cross_entropy, steps=2)
        for learner in (Plain(model.weight), ro.MAML(model, 0.1))
    )
    assert robust.explain(tasks).kind == "loop"
    close(*(gradient(model, lambda a=a: a.backward(tasks)) for a in (robust, known)))
    close(robust.predict(tasks), known.predict(tasks))


def test_dropout_in_an_own_loop_draws_as_the_unwrapped_learner_does(l2l):
    maml = l2l.algorithms.MAML(nn.Sequential(nn.Linear(30, 8), nn.Dropout(), nn.Linear(8, 2)), 0.1)
    tasks = random_tasks()
    plain = ro.AdversarialAdapter(maml, F.cross_entropy, steps=2, adversary=None, path="loop")
    with ro.seeded(3):
        expected = gradient(maml, lambda: loop_loss(maml, tasks, 2).backward())
    with ro.seeded(3):
        close(gradient(maml, lambda: plain.backward(tasks)), expected)


def test_batched_dropout_differs_between_tasks_and_has_exact_gradients():
    maml = ro.MAML(nn.Sequential(nn.Linear(30, 8), nn.Dropout(), nn.Linear(8, 2)), 0.1)
    tasks = ro.Tasks.cat([random_tasks(1)] * 2)
    plain = ro.AdversarialAdapter(maml, F.cross_entropy, adversary=None, path="span")

    def loss():
        with ro.seeded(3):
            return plain.meta_loss(tasks)

    assert not torch.allclose(*plain.predict(tasks))
    assert_is_derivative(maml, gradient(maml, lambda: loss().backward()), loss)


@pytest.mark.parametrize("interface", ["own loop", "batched"])
def test_lazy_parameters_take_their_shapes_from_the_first_task(l2l, interface):
    maml, tasks = l2l.algorithms.MAML(nn.LazyLinear(2), 0.1), random_tasks()
    plain = ro.AdversarialAdapter(maml, F.cross_entropy, adversary=None)
    if interface == "batched":
        loss = plain.meta_loss(tasks)
    else:
        loss = sum(plain.clone().adapt_to(*task[:2]).meta_loss(*task[2:]) for task in tasks) / 3
    close(gradient(maml, loss.backward), gradient(maml, loop_loss(maml, tasks, 1).backward))


def test_attacks_leave_batch_norm_statistics_to_the_clean_passes(l2l):
    case = zoo.KINDS["BatchNorm, tracked"]
    for name in "MAML", "subclass":
        model = case.build()
        robust = ro.AdversarialAdapter(LEARNERS[name](l2l, model), F.cross_entropy, steps=2)
        robust.predict(case.tasks())
        robust.explain(case.tasks())
        assert model[1].num_batches_tracked == 0
        robust.backward(case.tasks())
        assert model[1].num_batches_tracked == 3 * (2 + 1)


def test_a_cached_graph_layer_that_would_hide_the_attack_is_named(l2l):
    model = zoo.SharedGraph(gnn.SGConv(30, 2, cached=True))
    robust = ro.AdversarialAdapter(l2l.algorithms.MAML(model, 0.1), F.cross_entropy)
    with pytest.raises((RuntimeError, ValueError), match="SGConv 'layer' has cached=True"):
        robust.backward(zoo.four_nodes())


@pytest.mark.parametrize(
    ("kind", "remedy"), [("integer tokens", "attack_layer"), ("several inputs", "attack_input")]
)
def test_inputs_that_cannot_be_attacked_as_they_are_name_the_remedy(kind, remedy):
    case = zoo.KINDS[kind]
    with pytest.raises(TypeError, match=remedy):
        ro.AdversarialAdapter(ro.MAML(case.build(), 0.1), case.loss).backward(case.tasks())


def test_weights_reached_through_a_closure_are_refused():
    class Sneaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.head = nn.Linear(30, 4), nn.Linear(4, 2)
            self.layers = [self.first]

        def forward(self, x):
            return self.head(self.layers[0](x))

    with pytest.raises(RuntimeError, match=r"first\.weight"):
        ro.AdversarialAdapter(ro.MAML(Sneaky(), 0.1), F.cross_entropy).backward(random_tasks())
