"""Chunks, factors and compilation change the speed, and never the answer."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import robustopt as ro
import zoo
from reference import close, gradient, random_tasks
from robustopt.engine.chunking import chunks
from robustopt.learners.stacked import StackedLearner

pytestmark = pytest.mark.usefixtures("float64")


@given(runs=st.integers(1, 5), each=st.integers(1, 6), most=st.integers(1, 31))
def test_chunks_cover_every_task_once_with_its_own_run(runs, each, most):
    tasks = random_tasks(runs * each)
    parts = list(chunks(runs, tasks, most))
    assert max(len(part) for _, part in parts) <= most
    assert torch.equal(torch.cat([part.query_x for _, part in parts]), tasks.query_x)
    owners = [torch.arange(runs)[found] for found, _ in parts]
    owners = [
        o.repeat_interleave(len(p) // len(o)) for o, (_, p) in zip(owners, parts, strict=True)
    ]
    assert torch.equal(torch.cat(owners), torch.arange(runs).repeat_interleave(each))


@pytest.mark.parametrize("kind", ["perceptron", "BatchNorm, batch statistics"])
def test_a_tight_budget_gives_the_gradient_and_the_outputs_of_the_whole_batch(kind):
    case, sizes = zoo.KINDS[kind], []
    runs = ro.Runs(ro.MAML(case.build(), 0.1) for _ in range(2))
    tasks = ro.Tasks.cat([case.tasks(), case.tasks()])

    def spy(gradient, x):
        sizes.append(len(x))
        return 0.1 * gradient(x)

    whole, tight = (
        ro.AdversarialAdapter(runs, case.loss, adversary=spy, query_adversary=None, memory=m)
        for m in (None, 1e-6)
    )
    close(*(gradient(runs, lambda a=a: a.backward(tasks)) for a in (whole, tight)))
    assert sizes == [6, 1, 1, 1, 1, 1, 1]
    close(whole.predict(tasks), tight.predict(tasks))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("adversary", [None, ro.Wasserstein(), ro.NormBall(norm=torch.inf)])
def test_factored_updates_equal_the_loop(count, first_order, adversary):
    def model():
        return nn.Sequential(
            nn.Linear(90, 100), nn.Tanh(), nn.Linear(100, 100, False), nn.ReLU(), nn.Linear(100, 2)
        )

    runs = ro.Runs(ro.MAML(model(), 0.1, first_order) for _ in range(count))
    tasks, settings = random_tasks(4, shape=(90,)), {"steps": 3, "adversary": adversary}
    fast, loop = (
        ro.AdversarialAdapter(runs, F.cross_entropy, query_adversary=adversary, path=p, **settings)
        for p in ("stacked", "loop")
    )
    close(*(gradient(runs, lambda a=a: a.backward(tasks)) for a in (fast, loop)))
    close(fast.predict(tasks), loop.predict(tasks))


@pytest.mark.parametrize("rates", [(0.1, 0.1), (0.1, 0.3)])
def test_the_compiled_gradient_follows_new_tasks_weights_and_rates(rates, monkeypatch):
    if len(set(rates)) > 1:
        # A new rate makes a new record, which need not be compiled to be checked.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    maml = ro.MAML(nn.Sequential(nn.Linear(30, 4), nn.Tanh(), nn.Linear(4, 2)), 0.1)
    eager, compiled = (ro.AdversarialAdapter(maml, F.cross_entropy, compile=c) for c in (0, 1))
    for maml.lr in rates:
        tasks = random_tasks()
        close(*(gradient(maml, lambda a=a, t=tasks: a.backward(t)) for a in (eager, compiled)))
        maml.module[0].weight.data.mul_(1.5)


@pytest.mark.parametrize("kind", ["perceptron", "regression", "convolution"])
def test_a_step_reads_no_value_from_its_device(kind):
    """The meta device has no values, so any read raises, as does any tensor made on the CPU."""
    case = zoo.KINDS[kind]
    maml, tasks = ro.MAML(case.build(), 0.1).to("meta"), case.tasks().to("meta")
    robust = ro.AdversarialAdapter(maml, case.loss, query_adversary=ro.NormBall(), path=case.path)
    optimizer = ro.SharpnessMetaOptimizer(torch.optim.SGD(maml.parameters(), 0.1), probability=0)
    assert optimizer.step(lambda: robust.backward(tasks)).is_meta


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError, TypeError])
def test_an_error_of_a_batched_learner_surfaces_and_changes_no_later_choice(error, monkeypatch):
    def fail(*_):
        raise error("broken")

    tasks = random_tasks(8)
    robust = ro.AdversarialAdapter(ro.MAML(nn.Linear(30, 2), 0.1), F.cross_entropy)
    with monkeypatch.context() as patch:
        patch.setattr(StackedLearner, "fit", fail)
        for _ in range(2):
            with pytest.raises(error, match="broken"):
                robust.backward(tasks)
    assert robust.explain(tasks).kind == "span"


@pytest.mark.parametrize("call", ["backward", "predict"])
def test_a_body_that_does_not_adapt_runs_once_for_all_steps_and_tasks(call):
    model = nn.Sequential(nn.Linear(30, 7), nn.Dropout().eval(), nn.Softplus(), nn.Linear(7, 2))
    maml, tasks = ro.MAML(model, 0.1, adapted=["3"]), random_tasks(8)
    plain = ro.AdversarialAdapter(maml, F.cross_entropy, steps=5, adversary=None)
    getattr(plain, call)(tasks)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        getattr(plain, call)(tasks)
    assert [event.name for event in profile.events()].count("aten::softplus") == 2


@pytest.mark.parametrize("width", [3, 300])
@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("squash", [torch.tanh, torch.sin])
def test_a_weight_that_is_also_read_transposed_equals_the_loop(width, first_order, squash):
    class Autoencoder(nn.Linear):
        def forward(self, x):
            return squash(super().forward(x)) @ self.weight

    maml, tasks = ro.MAML(Autoencoder(30, width), 0.1, first_order), random_tasks()
    adapters = [
        ro.AdversarialAdapter(maml, F.cross_entropy, steps=2, path=p) for p in ("stacked", "loop")
    ]
    close(*(gradient(maml, lambda a=a: a.backward(tasks)) for a in adapters))


def test_support_and_queries_may_bring_different_objects_of_the_same_shape():
    class Scaled(nn.Linear):
        def forward(self, x, context):
            return super().forward(x * context.gain)

    tasks, (first, second) = (
        random_tasks(query=4),
        (SimpleNamespace(gain=torch.rand(30)) for _ in "ab"),
    )
    tasks = replace(tasks, support_x=(tasks.support_x, first), query_x=(tasks.query_x, second))
    maml = ro.MAML(Scaled(30, 2), 0.1)
    close(
        *(
            ro.AdversarialAdapter(maml, F.cross_entropy, adversary=None, path=p).predict(tasks)
            for p in ("stacked", "loop")
        )
    )
