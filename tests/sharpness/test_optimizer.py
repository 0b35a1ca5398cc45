import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector as vector
from torch.nn.utils import vector_to_parameters

import robustopt as ro
from reference import close, gradient, loop_loss, random_tasks

pytestmark = pytest.mark.usefixtures("float64")


def perceptron():
    return nn.Sequential(nn.Linear(30, 5), nn.Tanh(), nn.Linear(5, 2))


def always(model, **settings):
    base = torch.optim.SGD(model.parameters(), lr=0.1)
    return ro.SharpnessMetaOptimizer(base, **{"probability": 1, "radius": 0.2, **settings})


def counted(optimizer, updates):
    """Return the number of passes of each update."""
    weight = optimizer.param_groups[0]["params"][0]
    return [len([weight.sum().backward() for _ in optimizer.replay([0])]) for _ in range(updates)]


def loss_of(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize("interface", ["closure", "replay"])
@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("direction", ["first-order", "meta-gradient"])
def test_the_update_is_the_meta_gradient_at_the_worst_point(l2l, direction, adaptive, interface):
    model, tasks = perceptron(), random_tasks()
    twin = copy.deepcopy(model)
    start = vector(twin.parameters()).detach()

    def by_hand(first_order):
        maml = l2l.algorithms.MAML(twin, 0.3, first_order)
        return gradient(twin, lambda: loop_loss(maml, tasks, 2).backward())

    size = start.abs() if adaptive else 1
    uphill = size * by_hand(direction == "first-order")
    vector_to_parameters(start + 0.2 * size * uphill / uphill.norm(), twin.parameters())
    expected = start - 0.1 * by_hand(False)

    maml = l2l.algorithms.MAML(model, 0.3)
    robust = ro.AdversarialAdapter(maml, F.cross_entropy, steps=2, adversary=None)
    optimizer = always(model, direction=direction, adaptive=adaptive)
    if interface == "closure":
        optimizer.step(lambda: robust.backward(tasks))
    else:
        for x, y, query_x, query_y in optimizer.replay(tasks):
            (F.cross_entropy(robust.clone().adapt_to(x, y)(query_x), query_y) / 3).backward()
        optimizer.step()
    close(vector(model.parameters()), expected)


def test_the_coin_is_fair_seeded_and_leaves_the_global_generator_alone():
    def passes(seed):
        return counted(always(nn.Linear(1, 1), probability=0.25, seed=seed), 400)

    first = passes(1)
    assert 70 < first.count(2) < 130
    assert first == passes(1) != passes(2)
    optimizer = always(nn.Linear(1, 1), probability=0.5)
    before = torch.get_rng_state()
    list(optimizer.replay([0]))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_second_pass_repeats_tasks_and_dropout_and_leaves_buffers_alone():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout())
    optimizer, seen = always(model), []
    for task in optimizer.replay(random.random() for _ in range(2)):
        outputs = model(torch.randn(4, 3))
        outputs.square().sum().backward()
        seen.append((task, random.random(), (outputs == 0).tolist()))
    assert seen[:2] == seen[2:]
    assert seen[0] != seen[1]
    assert model[1].num_batches_tracked == 2


@pytest.mark.parametrize("ending", ["break", "exception", "closure exception", "overflow"])
def test_weights_come_back_however_the_second_pass_ends(ending):
    model, x = perceptron(), torch.randn(4, 30)
    optimizer, before = always(model), vector(model.parameters()).clone()

    def closure():
        if optimizer.repeating and "exception" in ending:
            raise KeyError
        (loss_of(model, x) * (torch.inf if optimizer.repeating else 1)).backward()

    def loop():
        for _ in optimizer.replay([0]):
            if optimizer.repeating and ending == "break":
                break
            closure()

    if ending == "break":
        loop()
    elif ending == "overflow":
        with pytest.warns(RuntimeWarning, match="skipped"):
            optimizer.step(closure)
    else:
        with pytest.raises(KeyError):
            loop() if ending == "exception" else optimizer.step(closure)
    assert torch.equal(vector(model.parameters()), before)


def test_a_zero_gradient_stays_finite():
    model = perceptron()
    before = vector(model.parameters()).clone()
    always(model).step(lambda: (0 * loss_of(model, torch.randn(4, 30))).backward())
    assert torch.equal(vector(model.parameters()), before)


@pytest.mark.parametrize("closure", [None, lambda: None])
def test_a_step_that_cannot_be_sharpness_aware_is_made_and_says_so(closure):
    w, optimizer = scalar(1)
    w.backward()
    with pytest.warns(UserWarning, match="sharpness-aware.*replay"):
        optimizer.step(closure)
    assert w.item() == pytest.approx(0.9)


def test_groups_and_schedulers_reach_the_base_optimizer_without_warnings():
    model, x = perceptron(), torch.randn(4, 30)
    optimizer = always(model[0])
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.0, "radius": 0.0})
    head = model[2].weight.clone()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in optimizer.replay([0]):
            assert torch.equal(model[2].weight, head)
            loss_of(model, x).backward()
        optimizer.step()
        scheduler.step()
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert [group["lr"] for group in optimizer.optimizer.param_groups] == [0.05, 0.0]


def test_clipping_after_the_loop_bounds_the_update():
    model = perceptron()
    optimizer, before = always(model), vector(model.parameters()).clone()
    for _ in optimizer.replay([0]):
        (100 * loss_of(model, torch.randn(4, 30))).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    assert (vector(model.parameters()) - before).norm().item() == pytest.approx(0.001, rel=1e-4)


def test_chunks_of_tasks_give_the_update_of_the_whole_batch():
    model, tasks, results = perceptron(), random_tasks(4), []
    for chunks in [tasks], [tasks[:1], tasks[1:]]:
        twin = copy.deepcopy(model)
        robust, optimizer = ro.AdversarialAdapter(ro.MAML(twin, 0.3), F.cross_entropy), always(twin)
        for chunk in optimizer.replay(chunks):
            robust.backward(chunk, weight=len(chunk) / len(tasks))
        optimizer.step()
        results.append(vector(twin.parameters()))
    close(*results)


def test_mixed_precision_follows_full_precision():
    model, results = perceptron().float(), []
    tasks = random_tasks().map_inputs(torch.Tensor.float)
    for mixed in False, True:
        twin = copy.deepcopy(model)
        robust, optimizer = ro.AdversarialAdapter(ro.MAML(twin, 0.1), F.cross_entropy), always(twin)
        scaler = torch.amp.GradScaler("cpu", enabled=mixed)
        for batch in optimizer.replay([tasks]):
            with torch.autocast("cpu", enabled=mixed):
                loss = robust.meta_loss(batch)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        results.append(vector(twin.parameters()) - vector(model.parameters()))
    assert 0 < (results[0] - results[1]).norm() < 0.05 * results[0].norm()


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    model, batches = perceptron(), [random_tasks() for _ in range(10)]

    def start():
        maml = ro.MAML(copy.deepcopy(model), 0.3)
        return maml, ro.SharpnessMetaOptimizer(torch.optim.Adam(maml.parameters()), probability=0.5)

    def train(maml, optimizer, batches):
        robust = ro.AdversarialAdapter(maml, F.cross_entropy)
        for tasks in batches:
            optimizer.step(lambda tasks=tasks: robust.backward(tasks))
        return vector(maml.parameters())

    first, second = start(), start()
    train(*first, batches[:5])
    torch.save([part.state_dict() for part in first], tmp_path / "run.pt")
    for part, state in zip(second, torch.load(tmp_path / "run.pt"), strict=True):
        part.load_state_dict(state)
    assert torch.equal(train(*second, batches[5:]), train(*start(), batches))


def test_it_works_alone_in_a_higher_loop():
    higher = pytest.importorskip("higher")
    model, tasks = perceptron(), random_tasks()
    twin = copy.deepcopy(model)
    optimizer = always(model)
    for x, y, query_x, query_y in optimizer.replay(tasks):
        inner = torch.optim.SGD(model.parameters(), lr=0.3)
        with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (fast, step):
            step.step(F.cross_entropy(fast(x), y))
            (F.cross_entropy(fast(query_x), query_y) / len(tasks)).backward()
    optimizer.step()

    plain = ro.AdversarialAdapter(ro.MAML(twin, 0.3), F.cross_entropy, adversary=None)
    always(twin, direction="meta-gradient").step(lambda: plain.backward(tasks))
    close(vector(model.parameters()), vector(twin.parameters()))


def test_each_parameter_can_move_in_units_of_its_own_norm():
    a, b = nn.Parameter(torch.tensor([3.0, 4.0])), nn.Parameter(torch.tensor([12.0]))
    optimizer = ro.SharpnessMetaOptimizer(
        torch.optim.SGD([a, b], 0), radius=0.1, probability=1, adaptive="norm"
    )
    for _ in optimizer.replay([0]):
        shifted = torch.cat([a, b]).detach()
        (a[0] + b[0]).backward()
    close(shifted, torch.tensor([3 + 0.1 * 25 / 13, 4, 12 + 0.1 * 144 / 13]))


def scalar(probability, value=1.0):
    w = nn.Parameter(torch.tensor(value))
    return w, ro.SharpnessMetaOptimizer(torch.optim.SGD([w], 0.1), probability=probability)


@pytest.mark.parametrize("probability", [0, 0.01, 1])
def test_a_closure_adds_to_new_gradients_and_clears_spent_ones(probability):
    w, optimizer = scalar(probability, 0.0)
    (5 * w).backward()
    for _ in range(3):
        optimizer.step(lambda: w.backward())
    assert w.item() == pytest.approx(-0.8)


@pytest.mark.parametrize("probability", [0.01, 1])
def test_backward_after_the_loop_is_stopped_at_the_first_update(probability):
    w, optimizer = scalar(probability)
    sum(w * task for task in optimizer.replay([1, 2])).backward()
    with pytest.raises(RuntimeError, match="inside the replay"):
        optimizer.step()
    assert w == 1


@pytest.mark.parametrize("probability", [0.01, 1])
def test_the_models_other_parameters_get_their_gradient_once(probability):
    model = nn.ParameterList([torch.tensor(1.0), torch.tensor(1.0)])
    optimizer = ro.SharpnessMetaOptimizer(torch.optim.SGD([model[0]], 0.1), probability=probability)
    model[1].grad = torch.tensor(10.0)
    for _ in optimizer.replay([0]):
        (model[0] + 3 * model[1]).backward()
    assert model[1].grad == 13


def test_a_closure_over_tasks_that_run_out_is_refused():
    (w, optimizer), tasks = scalar(1), iter([1, 2])
    with pytest.raises(RuntimeError, match="Draw the tasks before"):
        optimizer.step(lambda: [(w * task).backward() for task in tasks])
    assert w == 1


def test_an_ordinary_update_runs_the_loop_once_and_lets_it_count():
    (w, optimizer), total = scalar(1e-9), 0.0
    for task in optimizer.replay([1, 2]):
        (w * task).backward()
        total += task
    assert total == 3


@pytest.mark.parametrize("probability", [0, 1])
def test_the_tracked_loss_is_the_mean_at_the_unshifted_weights(probability):
    w, optimizer = scalar(probability)
    for expected in 1.5, 1.5 * 0.7:
        optimizer.zero_grad()
        for task in optimizer.replay([1, 2]):
            (loss := w * task).backward()
            optimizer.track(loss)
        assert optimizer.step().item() == pytest.approx(expected)


class NoClosure(torch.optim.SGD):
    def step(self):
        super().step()


class ClosureWithoutGradients(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and closure()
        super().step()
        return loss


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("base", [torch.optim.SGD, NoClosure, ClosureWithoutGradients])
def test_any_optimizer_gets_the_gradient_at_the_worst_point(base, sign, dtype):
    start = torch.randn(3, dtype=dtype)
    w = nn.Parameter(start.clone())
    inner = base([w], 0.1, maximize=sign < 0)
    optimizer = ro.SharpnessMetaOptimizer(inner, radius=0.5, probability=1)
    optimizer.step(lambda: (sign * w.abs().square().sum()).backward())
    close(w.detach(), start - 0.1 * 2 * (start + 0.5 * start / start.norm()))


def test_a_line_search_calls_the_closure_as_often_as_it_likes():
    w = nn.Parameter(torch.tensor([3.0, -2.0]))
    optimizer = ro.SharpnessMetaOptimizer(torch.optim.LBFGS([w]), radius=1e-6, probability=1)

    def closure():
        (loss := (w * torch.tensor([1.0, 5.0])).square().sum()).backward()
        return loss

    assert optimizer.step(closure) == 109
    assert w.norm() < 1e-3


def test_autocast_sees_the_shifted_and_the_updated_weights():
    model, seen = nn.Linear(1, 1, bias=False).float(), []
    nn.init.ones_(model.weight)
    optimizer = always(model, radius=1)
    with torch.autocast("cpu"):
        for _ in range(2):
            optimizer.zero_grad()
            for x in optimizer.replay([torch.ones(1).float()]):
                seen.append(model(x))
                seen[-1].backward()
            optimizer.step()
    assert [each.item() for each in seen] == pytest.approx([1, 2, 0.9, 1.9], abs=0.01)


def test_the_coin_ignores_the_default_device():
    _, optimizer = scalar(1e-9)
    with torch.device("meta"):
        assert list(optimizer.replay([0])) == [0]


@pytest.mark.parametrize("probability", [0, 0.01, 1])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.filterwarnings("ignore:The gradient is not finite")
def test_only_the_update_that_overflows_is_dropped(probability, scaled):
    w, scaler = nn.Parameter(torch.ones(1).float()), torch.amp.GradScaler("cpu", enabled=scaled)
    optimizer = ro.SharpnessMetaOptimizer(torch.optim.SGD([w], 0.1), probability=probability)
    for slope in torch.inf, 1, 1:
        optimizer.zero_grad()
        for _ in optimizer.replay([0]):
            scaler.scale(slope * w.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert w.item() == pytest.approx(0.8)


def test_a_nan_gradient_under_a_finite_loss_reaches_no_weight():
    w, optimizer = scalar(0, 0.0)
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step(lambda: (w * w).sqrt().backward())
    assert w == 0


def test_state_dict_hooks_fire_in_order():
    (_, optimizer), fired = scalar(0.5), []
    for name in "state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post":
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: fired.append(name))
    optimizer.load_state_dict(optimizer.state_dict())
    assert fired == [
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ]


def test_distributed_checkpoints_keep_the_coin_the_steering_and_the_average(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import (
        get_optimizer_state_dict,
        set_optimizer_state_dict,
    )

    model = perceptron()
    saved, loaded = (
        ro.SharpnessMetaOptimizer(torch.optim.Adam(model.parameters()), seed=s) for s in (1, 2)
    )
    for _ in range(10):
        saved.observe(0.8, 1.0)
        saved.step(lambda: loss_of(model, torch.ones(30)).backward())
    saved.zero_grad()
    checkpoint.save(get_optimizer_state_dict(model, saved), checkpoint_id=tmp_path)
    checkpoint.load(state := get_optimizer_state_dict(model, loaded), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, loaded, state)
    assert 0.3 < loaded.probability == saved.probability < 0.9
    assert counted(saved, 30) == counted(loaded, 30)
    with saved.averaged():
        expected = vector(model.parameters()).clone()
    with loaded.averaged():
        assert torch.equal(vector(model.parameters()), expected)
