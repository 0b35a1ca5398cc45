from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F

import robustopt as ro
import robustopt_graph as graph
from robustopt_graph.backbones.agreement import Agreement
from robustopt_graph.backbones.hop_mix import Views
from robustopt_graph.defence import Defence
from robustopt_graph.evaluation.attacks import Attacker
from robustopt_graph.fewshot.classifier import Classifier
from robustopt_graph.fewshot.spaces import prepare
from robustopt_graph.propagation import WeightedStep, as_tensor, step_of
from robustopt_graph.reduction import Reduction, features_of

NONE = {"log_knee": -20.0, "gates": np.zeros((3, 2, 2)).tolist()}


@pytest.fixture(scope="module")
def texts(make_graph):
    """Each of 600 nodes has about 15 of 800 words, and four neighbours."""
    data = make_graph(classes=4, size=150, width=800)
    data.x, data.edge_index = (data.x > 4.7).float(), data.edge_index[:, ::2]
    return graph.as_graph(data)


def weighted_step(data, weights=None):
    weights = torch.ones(data.adjacency.nnz) if weights is None else weights
    return WeightedStep(data.edge_index, weights, len(data))


def worst(data, numbers, attack, size):
    backbone = graph.HopMix(defence=numbers)
    tasks = graph.Episodes(queries=10).source(data, [0, 1])(30, np.random.default_rng(0))
    learner = graph.ProtoMAML(backbone.build(None, 2))
    adapter = ro.AdversarialAdapter(learner, F.cross_entropy, steps=0, adversary=None)
    attacker = Attacker(backbone, data)
    with ro.seeded(0):
        if attack == "edges":
            found = [inputs for _, inputs in attacker.edges(adapter, tasks, size)]
        else:
            shifted = dict(attacker.shifted(adapter, tasks, size))
            found = [backbone.prepare(shifted[f"own, {spread}"]) for spread in ("45%", "one")]
    return min(ro.accuracy(adapter, tasks.map_inputs(x.__getitem__)).mean() for x in found)


@pytest.mark.parametrize(("attack", "size"), [("features", 0.04), ("edges", 0.05)])
def test_the_shipped_defence_resists_on_a_graph_that_it_never_saw(texts, attack, size):
    assert worst(texts, None, attack, size) > worst(texts, NONE, attack, size) + 3


@pytest.mark.parametrize("seed", range(3))
def test_a_gate_is_its_formula(texts, seed):
    rng, links = np.random.default_rng(seed), texts.adjacency.toarray()
    x, matrix = np.eye(4)[texts.y] + rng.normal(size=(len(texts), 4)) / 2, rng.normal(size=(2, 2))
    z = x / np.linalg.norm(x, axis=1, keepdims=True)
    c, d = z @ z.T, links.sum(1).mean()
    m, v = c[links > 0].mean(), np.mean(c**2)
    a, b = matrix @ [1, 2 * (m**2 / v - 2) / (m**2 / v + 2)]
    gate = links / (1 + np.exp(-(a / (1 + (d / 8) ** 4) * m / (2 * v) * (c - m) + b)))
    gate = gate / gate[links > 0].mean() + np.eye(len(x))
    expected = gate / np.sqrt(np.outer(gate.sum(1), gate.sum(1))) @ x
    defence, x = Defence.of(NONE | {"gates": [matrix.tolist()] * 2}), torch.tensor(x).float()
    for step in step_of(texts), weighted_step(texts):
        np.testing.assert_allclose(defence.gated(0, step, x)(x), expected, atol=1e-4)


def test_the_gradients_that_train_the_defence_match_finite_differences(texts):
    x, step = as_tensor(features_of(texts)).to_dense().double(), torch.ones(texts.adjacency.nnz)
    reduce = Reduction.fit(features_of(texts), 4)
    wide = {name: getattr(reduce, name).double() for name in ("scale", "rarity", "mean", "basis")}

    def run(log_knee, gates):
        z = replace(reduce, knee=log_knee.exp(), **wide)(x + 0.1 * x.roll(1, 1))
        return Defence(log_knee, gates).gated(1, weighted_step(texts, step.double()), z)(z)[:2]

    start = torch.tensor(-3.5), torch.linspace(-1, 1, 8).view(2, 2, 2)
    knee, gates = (each.double().requires_grad_() for each in start)
    assert torch.autograd.gradcheck(run, (knee, gates), fast_mode=True)
    assert all(each.any() for each in torch.autograd.grad(run(knee, gates).sum(), (knee, gates)))


def test_an_attack_sees_how_edges_turn_the_shared_directions(texts):
    x = features_of(texts)
    views = Views(texts, x, Defence.of())

    def likeness(weights):
        shared = views.agreement(as_tensor(x), weighted_step(texts, weights)).shared
        return shared[texts.y == 0].mean(0) @ shared[texts.y == 1].mean(0)

    weights = torch.ones(texts.adjacency.nnz, requires_grad=True)
    (slope,) = torch.autograd.grad(likeness(weights), weights)
    move = 0.02 * slope.sign()
    rise = likeness(1 + move) - likeness(1 - move)
    assert rise.item() == pytest.approx(2 * slope @ move, rel=0.5)


@pytest.mark.parametrize("seed", range(3))
def test_columns_of_noise_get_little_of_the_shared_directions(texts, seed):
    """With few neighbours, much of a node's neighbourhood is itself, so its noise agrees too."""
    rng = np.random.default_rng(seed)
    classes = np.eye(4)[texts.y]
    x = np.hstack([classes - classes.mean(0), rng.normal(size=(len(texts), 28)) / 2])
    step, x = step_of(texts), torch.tensor(x).float()
    shared = Agreement(texts, x, step, lambda x: x, Defence.of(NONE)).shared.numpy()
    explained = classes @ np.linalg.lstsq(classes, shared)[0]
    share = np.square(explained).sum() / np.square(shared).sum()
    assert share > 0.8


def test_columns_that_repeat_or_never_vary_leave_an_attack_its_gradient(make_graph):
    data = make_graph(width=3)
    data.x = F.pad(data.x.repeat(1, 4), (0, 8))
    data = graph.as_graph(data)
    x = as_tensor(data.features).clone().requires_grad_()
    views = Views(data, data.features, Defence.of())(x, weighted_step(data))
    (slope,) = torch.autograd.grad(views[:9].sum(), x)
    assert slope.isfinite().all()
    assert slope.any()


@pytest.mark.parametrize("words", [10, 1500])
def test_the_words_of_a_text_of_any_length_are_kept(words):
    x = sp.csr_array(np.float32(np.random.default_rng(0).random((100, 30_000)) < words / 30_000))
    knee = Defence.of().log_knee.exp()
    plain, defended = (Reduction.fit(x, 100, each)(as_tensor(x)) for each in (None, knee))
    torch.testing.assert_close(defended @ defended.T, plain @ plain.T, atol=0.02, rtol=0)


def test_a_saved_model_keeps_its_defence_when_another_is_shipped(texts, tmp_path):
    defence = Defence.of(NONE)
    views, spaces = prepare(texts, defence)
    model = graph.FewShotModel(
        Classifier(texts, views, {}, lambda: spaces, defence=defence).trained(0)
    )
    model.save(tmp_path / "model")
    loaded, task = graph.load(tmp_path / "model"), ({0: "a", 1: "b"}, range(4, 40))
    for found in loaded, loaded.on(texts):
        np.testing.assert_allclose(
            found.predict_proba(*task), model.predict_proba(*task), atol=1e-5
        )
