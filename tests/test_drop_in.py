"""The adapter as a module, on data of any structure, and down to an exported model."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
import zoo
from reference import close, gradient, loop_loss, random_tasks

pytestmark = pytest.mark.usefixtures("float64")


def perceptron():
    return nn.Sequential(nn.Linear(30, 5), nn.Tanh(), nn.Linear(5, 2))


def pickled(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_trains_itself_and_not_the_original(l2l, duplicate):
    robust, tasks = (
        ro.AdversarialAdapter(l2l.algorithms.MAML(perceptron(), 0.1), F.cross_entropy, steps=2),
        random_tasks(),
    )
    expected = gradient(robust, lambda: robust.backward(tasks))
    twin = duplicate(robust)
    close(gradient(twin, lambda: twin.backward(tasks)), expected)
    assert not gradient(robust, lambda: twin.backward(tasks)).any()


def test_state_mode_and_type_reach_the_model_and_the_loss():
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2]))
    robust, other = (
        ro.AdversarialAdapter(ro.MAML(perceptron().append(nn.Dropout()), 0.1), loss) for _ in "ab"
    )
    other.load_state_dict(robust.state_dict())
    tasks = random_tasks().map_inputs(torch.Tensor.float)
    close(robust.float().eval().predict(tasks), other.float().eval().predict(tasks))


def test_settings_are_live_and_a_bad_one_changes_nothing(l2l):
    maml, tasks = l2l.algorithms.MAML(perceptron(), 0.1), random_tasks()
    robust = ro.AdversarialAdapter(maml, F.cross_entropy)
    robust.backward(tasks)
    robust.steps, robust.adversary, robust.lr = 10, None, 0.3
    with pytest.raises(ValueError, match="steps"):
        robust.steps = -1
    assert (robust.steps, maml.lr) == (10, 0.3)
    close(robust.meta_loss(tasks), loop_loss(maml, tasks, 10))


@pytest.mark.parametrize("path", ["loop", "stacked", "span"])
@pytest.mark.parametrize("kind", [ro.MAML, ro.Reptile])
def test_training_returns_the_outputs_that_predict_would(kind, path):
    robust, tasks = (
        ro.AdversarialAdapter(kind(perceptron(), 0.1), F.cross_entropy, path=path),
        random_tasks(),
    )
    loss, outputs = robust.backward(tasks, return_outputs=True)
    close((loss, outputs), (robust.meta_loss(tasks), robust.predict(tasks)))


def test_tests_may_take_more_steps_than_training():
    maml, tasks = ro.MAML(perceptron(), 0.1), random_tasks()
    mixed, short, long = (
        ro.AdversarialAdapter(maml, F.cross_entropy, **s)
        for s in ({"test_steps": 4}, {}, {"steps": 4})
    )
    close(
        (mixed.meta_loss(tasks), mixed.predict(tasks)),
        (short.meta_loss(tasks), long.predict(tasks)),
    )


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(30, 3)

    def forward(self, x, gain):
        h = self.layer(x) * gain
        return {"logits": h[:, :2], "more": (h[:, 2], None)}


@pytest.mark.parametrize("padded", [False, True])
def test_inputs_targets_and_outputs_may_be_nested(padded):
    def loss(outputs, y):
        return F.cross_entropy(outputs["logits"], y["labels"]) + F.mse_loss(
            outputs["more"][0], y["size"]
        )

    def part(count):
        return {"x": torch.randn(count, 30), "gain": torch.rand(count, 1)}, {
            "size": torch.randn(count),
            "labels": torch.arange(count) % 2,
        }

    listed = [(*part(4), *part(3 + padded * (n % 2))) for n in range(4)]
    maml, tasks = ro.MAML(TwoHeads(), 0.1), ro.Tasks.pad(listed)
    tasks = tasks if padded else tasks.trimmed()
    loop, stacked = (
        ro.AdversarialAdapter(maml, loss, attack_input="x", path=p) for p in ("loop", "stacked")
    )
    close(
        gradient(maml, lambda: stacked.backward(tasks)),
        gradient(maml, lambda: loop.backward(listed)),
    )
    close(stacked.predict(tasks), loop.predict(listed))
    measures = ro.robustness_measures(shots=3)
    scores = [
        ro.evaluate({"": a}, tasks, {k: m for k, m in measures.items() if "attack" not in k}).scores
        for a in (loop, stacked)
    ]
    close(*scores)


def test_queries_without_labels_serve_only_predictions():
    tasks, robust = (
        random_tasks(),
        ro.AdversarialAdapter(ro.MAML(perceptron(), 0.1), F.cross_entropy),
    )
    unlabelled = ro.Tasks(tasks.support_x, tasks.support_y, tasks.query_x, None)
    close(robust.predict(unlabelled), robust.predict(tasks))
    close(robust.predict(ro.Tasks.pad(unlabelled)), robust.predict(tasks))
    with pytest.raises(ValueError, match="query_y is None"):
        robust.backward(unlabelled)


def test_without_an_adversary_a_clone_adapts_to_any_loss(l2l):
    maml, x = l2l.algorithms.MAML(perceptron(), 0.1), torch.randn(6, 30)

    def policy_gradient(learner):
        def loss():
            return -(
                torch.distributions.Categorical(logits=learner(x)).log_prob(x[:, 0] > 0) * x[:, 1]
            ).mean()

        learner.adapt(loss())
        loss().backward()

    plain = ro.AdversarialAdapter(maml, F.cross_entropy, adversary=None)
    close(*(gradient(maml, lambda m=m: policy_gradient(m.clone())) for m in (plain, maml)))


@pytest.mark.parametrize(
    "kind",
    ["perceptron", "tied weights", "LSTM", "weight norm", "BatchNorm, tracked", "frozen weights"],
)
def test_an_exported_model_stands_alone(kind):
    case = zoo.KINDS[kind]
    model, (x, y, query_x, _) = case.build(), next(iter(case.tasks()))
    learner = ro.AdversarialAdapter(ro.MAML(model, 0.1), case.loss).clone().adapt_to(x, y)
    expected, exported = learner(query_x), learner.export()
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert [(n, type(w)) for n, w in exported.named_parameters()] == [
        (n, nn.Parameter) for n, _ in model.named_parameters()
    ]
    close(torch.export.export(exported, (query_x,)).module()(query_x), expected)


def test_a_transform_that_adapts_does_so_in_every_kind_of_pass(l2l):
    transform = l2l.optim.ModuleTransform(l2l.nn.Scale)
    gbml, tasks = (
        l2l.algorithms.GBML(perceptron(), transform, 0.5, adapt_transform=True),
        random_tasks(),
    )
    plain = ro.AdversarialAdapter(gbml, F.cross_entropy, steps=3, adversary=None)
    close(F.cross_entropy(plain.predict(tasks).mT, tasks.query_y), loop_loss(gbml, tasks, 3))
    optimizer = ro.SharpnessMetaOptimizer(torch.optim.SGD(gbml.parameters(), 0.1), probability=1)
    expected = loop_loss(gbml, tasks, 3)
    close(optimizer.step(lambda: plain.backward(tasks)), expected)


def test_the_own_loop_and_export_work_under_inference_mode():
    robust = ro.AdversarialAdapter(ro.MAML(perceptron(), 0.1), F.cross_entropy)
    with torch.inference_mode():
        tasks = random_tasks(1)
        x, y, query_x, query_y = next(iter(tasks))
        learner = robust.clone().adapt_to(x, y)
        close(learner.meta_loss(query_x, query_y), robust.meta_loss(tasks))
        exported = learner.export()
    assert not any(weight.is_inference() for weight in exported.parameters())
