"""What differs off the CPU. The tests that need a GPU skip without one."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, global_mean_pool

import robustopt as ro
import zoo
from reference import gradient, random_tasks
from robustopt._torch import distributed

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPUS = [
    pytest.param("cuda", marks=needs_cuda),
    pytest.param(
        "mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
    ),
]


def test_a_job_on_the_cpu_joins_by_gloo_also_where_there_is_a_gpu(monkeypatch):
    backends = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(distributed.dist, "is_torchelastic_launched", lambda: True)
    monkeypatch.setattr(distributed.dist, "init_process_group", backends.append)
    monkeypatch.setattr(distributed.dist, "destroy_process_group", lambda: None)
    with distributed.launched("cpu"):
        assert backends == ["gloo"]


def test_the_span_is_not_taken_where_products_are_rounded():
    robust = ro.AdversarialAdapter(ro.MAML(nn.Linear(30, 2), 0.1), F.cross_entropy)
    try:
        torch.set_float32_matmul_precision("high")
        assert robust.explain(random_tasks(8)).kind == "stacked"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert robust.explain(random_tasks(8)).kind == "span"


def test_no_pass_over_an_rnn_runs_on_cudnn():
    model, enabled = zoo.Recurrent(nn.LSTM).eval(), set()
    model.register_forward_hook(lambda *_: enabled.add(torch.backends.cudnn.enabled))
    robust, tasks = (
        ro.AdversarialAdapter(ro.MAML(model, 0.1), F.cross_entropy),
        random_tasks(shape=(4, 3)),
    )
    robust.predict(tasks, attack=ro.NormBall())
    x, y, query_x, query_y = next(iter(tasks))
    robust.clone().adapt_to(x, y).meta_loss(query_x, query_y)
    assert enabled == {False}


@needs_cuda
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("path", ["loop", None])
@pytest.mark.parametrize(
    "kind", sorted(zoo.KINDS.keys() - {"GCN, one shared graph", "PyG Sequential"})
)
def test_the_gradient_on_a_gpu_is_that_on_the_cpu(kind, path):
    case = zoo.KINDS[kind]
    robust, tasks = (
        ro.AdversarialAdapter(ro.MAML(case.build().eval(), 0.1), case.loss, path=path, **case.site),
        case.tasks(),
    )
    moved = copy.deepcopy(robust).cuda()
    found = gradient(moved, lambda: moved.backward(tasks.to("cuda")))
    torch.testing.assert_close(found.cpu(), gradient(robust, lambda: robust.backward(tasks)))


@pytest.mark.parametrize("device", GPUS)
def test_scores_come_back_from_a_gpu_and_nan_is_no_score(device):
    robust = ro.AdversarialAdapter(ro.MAML(nn.Linear(30, 2), 0.1), F.cross_entropy).to(device)
    tasks = random_tasks().to(device)
    assert ro.evaluate({"": robust}, tasks).scores[""]["accuracy"].shape == (1, 3)
    tasks.query_x[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        ro.evaluate({"": robust}, tasks)


@needs_cuda
def test_work_on_the_cpu_wakes_no_gpu():
    code = (
        "import torch, robustopt as ro; x, y = torch.rand(4, 3, 9), torch.zeros(4, 3).long();"
        "from torch import nn;"
        "a = ro.AdversarialAdapter(ro.MAML(nn.Linear(9, 2), 0.1), nn.CrossEntropyLoss());"
        "a.backward(ro.Tasks(x, y, x, y)); assert not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_rnn_adapts_once_the_float32_precision_is_set():
    code = (
        "import torch, zoo, robustopt as ro; torch.backends.fp32_precision = 'ieee';"
        "case = zoo.KINDS['LSTM']; maml = ro.MAML(case.build(), 0.1);"
        "ro.AdversarialAdapter(maml, case.loss, path='loop').backward(case.tasks());"
        "assert torch.backends.cudnn.enabled"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(zoo.__file__).parent)


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_dropout_repeats_in_the_second_pass_and_in_a_resumed_run(device, tmp_path):
    model = nn.Sequential(nn.Linear(30, 8), nn.Dropout(), nn.Linear(8, 2)).to(device)
    tasks = random_tasks().to(device)

    def train(steps, folder, seed):
        torch.manual_seed(seed)
        robust = ro.AdversarialAdapter(ro.MAML(copy.deepcopy(model), 0.1), F.cross_entropy)
        adam = torch.optim.Adam(robust.parameters())
        optimizer = ro.SharpnessMetaOptimizer(adam, probability=1, average=False)
        ro.meta_train(robust, optimizer, lambda _: tasks, steps=steps, output=tmp_path / folder)
        return optimizer, list(robust.parameters())

    train(2, "resumed", 0)
    (optimizer, resumed), (_, whole) = train(4, "resumed", 1), train(4, "whole", 0)
    torch.testing.assert_close(resumed, whole)
    masks = []
    for x in optimizer.replay([torch.ones(99, device=device)]):
        masks.append(F.dropout(x))
        resumed[0].sum().backward()
    assert torch.equal(*masks)


def _graphs(count):
    parts = [
        Data(x=torch.randn(n, 30), edge_index=torch.randint(n, (2, 9))) for n in range(3, count + 3)
    ]
    return Batch.from_data_list(parts), torch.arange(count) % 2


class _Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = GCNConv(30, 2), nn.BatchNorm1d(2)

    def forward(self, graph):
        return global_mean_pool(self.norm(self.layer(graph.x, graph.edge_index)), graph.batch)


def _rows(count):
    return torch.randn(count, 30), torch.arange(count) % 2


def _with_input_gradients(model, x, y):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return F.cross_entropy(model(x), y) + slope.square().mean()


def _perceptron():
    return nn.Sequential(nn.Linear(30, 4), nn.Tanh(), nn.Linear(4, 2))


WORKLOADS = {
    "graphs": (lambda: ro.MAML(_Pooled(), 0.1), _graphs, {}),
    "Adam": (lambda: ro.MAML(_perceptron(), 0.01, optimizer=torch.optim.Adam, clip=1.0), _rows, {}),
    "implicit": (lambda: ro.IMAML(_perceptron(), 0.05, 10.0), _rows, {"steps": 9}),
    "segments": (lambda: ro.MAML(_perceptron(), 0.01), _rows, {"steps": 20, "memory": 1e-6}),
    "residual": (
        lambda: ro.MAML(_perceptron(), 0.1),
        _rows,
        {"loss": ro.ModelLoss(_with_input_gradients)},
    ),
}


@needs_cuda
@pytest.mark.usefixtures("float64")
@pytest.mark.filterwarnings("error:Tasks now run")
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_steered_run_on_a_list_of_tasks_ends_on_a_gpu_as_on_the_cpu(name):
    (build, part, settings), found = WORKLOADS[name], []
    learner, tasks = build(), ro.Tasks.pad((*part(n), *part(8 - n)) for n in range(2, 7))
    for device in "cpu", "cuda":
        robust = ro.AdversarialAdapter(
            copy.deepcopy(learner), **{"loss": F.cross_entropy, **settings}
        )
        optimizer = ro.SharpnessMetaOptimizer(torch.optim.SGD(robust.to(device).parameters(), 0.1))
        for _ in range(3):
            optimizer.observe(0.01, 1.0)
            optimizer.step(partial(robust.backward, tasks.to(device)))
        with optimizer.averaged():
            scores = ro.evaluate(
                {"": robust}, tasks.to(device), {"attacked": ro.AttackedAccuracy(restarts=0)}
            )
            found.append((robust.predict(tasks.to(device)).cpu(), scores.scores))
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-6)
