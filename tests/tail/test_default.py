from dataclasses import replace

import numpy as np
import torch

from robustopt_tail import Additive, DeepWalk, MetaPooling, compare, load_benchmark
from robustopt_tail.default import simulation, training
from robustopt_tail.default.context import Context
from robustopt_tail.default.restoration import restoration
from robustopt_tail.evaluation.datasets import Benchmark


def test_a_simulated_tail_keeps_few_links_and_no_trace_of_its_vector(problem):
    nodes, other = problem.heads[::9], problem.x.copy()
    other[nodes] += 100
    one, two = (
        simulation.thinned(replace(problem, x=x), nodes, np.random.default_rng(0))
        for x in (problem.x, other)
    )
    np.testing.assert_array_equal(one.x, two.x)
    assert one.degree[nodes].max() <= 5 and len(set(one.degree[nodes])) > 2
    assert (one.links != one.links.T).nnz == (one.links > problem.links).nnz == 0


def test_padding_changes_no_prediction(problem):
    context, learner = Context.of(problem, np.random.default_rng(0)), training.new_learner()
    torch.nn.init.normal_(learner.module.head.weight)
    short, long = (
        training.adapter(learner).predict(context.tasks(np.array([[3, 50] + [-1] * padding])))
        for padding in (0, 7)
    )
    torch.testing.assert_close(short, long, atol=1e-4, rtol=0)


def test_meta_training_lowers_the_loss_of_fresh_tasks(problem):
    rng, learner = np.random.default_rng(0), training.new_learner()
    problem = replace(problem, x=(problem.x - problem.x.mean(0)) / 4)
    tasks, _ = simulation.simulate(problem, problem.x, rng)
    with torch.no_grad():
        learner.module.head.bias.copy_(torch.tensor([3.0, 0.0]))
    before = training.adapter(learner).meta_loss(tasks)
    training.train(learner, problem, problem.x, 50, rng)
    assert training.adapter(learner).meta_loss(tasks) < 0.9 * before


def test_the_links_objective_ranks_held_out_links_best(graph):
    methods = {"mean": Additive(), "links": MetaPooling(objective="links", steps=0)}
    report = compare(Benchmark.of(graph), DeepWalk(width=16), methods, task="links", seeds=[0, 1])
    base, mean, links = (row["MRR"] for row in report.results())
    assert links > max(base, mean) + 2


def test_the_default_improves_the_links_of_email(data_folder):
    methods = {"default": MetaPooling(objective="links")}
    report = compare(load_benchmark("email"), DeepWalk(epochs=1), methods, task="links", seeds=[0])
    assert report.results()[1]["gain"] > 1


def test_restoration_lifts_the_direction_that_smoothing_damps():
    sharp = np.random.default_rng(0).normal(size=(500, 3)).astype("f4")
    gains = restoration(sharp * np.float32([1, 1, 0.4]), sharp).diagonal()
    assert gains[2] > 1.2 * gains[:2].max()
