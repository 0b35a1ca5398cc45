"""Checks for a plugin's own tests. Each raises `AssertionError` with what is wrong."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustopt._torch.borrowing import seeded
from robustopt.adapter import AdversarialAdapter
from robustopt.adversaries import Adversary
from robustopt.algorithms.maml import MAML
from robustopt.experiments.parts import Backbone, Sampler, look_up, suited
from robustopt.tasks import Tasks


def check_adversary(adversary: Adversary) -> None:
    """Check the shift's shape and values, and any claim to stay in the span."""
    with seeded(0):
        for shape in (4, 12), (3, 4, 12):
            x = torch.randn(shape, dtype=torch.float64)
            x[..., 0, :] = 0
            before = x.clone()
            for gradient in torch.cos, torch.zeros_like:
                shift = adversary(gradient, x)
                assert (shift.shape, shift.dtype) == (x.shape, x.dtype), "The shift is not like x."
                assert shift.isfinite().all(), "A zero sample or gradient gives NaN."
                assert torch.equal(x, before), "The adversary changes x in place."
        maml = MAML(torch.nn.Linear(12, 2).double(), 0.1)
    if getattr(adversary, "stays_in_span", False):
        y = torch.arange(4).remainder(2).expand(3, 4)
        loop, span = (
            AdversarialAdapter(
                maml, torch.nn.functional.cross_entropy, adversary=adversary, path=path
            ).predict(Tasks(x, y, x + 1, y))
            for path in ("loop", "span")
        )
        assert torch.allclose(loop, span), "The adversary sets stays_in_span, but leaves the span."


def check_sampler(sampler: Sampler, data: Any, tasks: int = 32) -> None:
    """Check that draws depend on ``rng`` alone and that no test item is used before the test."""
    splits = sampler.splits(data, np.random.default_rng(0))
    assert splits, "The sampler returned no split."
    for split in splits:
        items: dict[str, set[bytes]] = {}
        for role in "train", "validation", "test":
            if (source := getattr(split, role)) is None:
                continue
            drawn, again = (_under(seed, suited(source, data), tasks) for seed in (1, 2))
            assert len(drawn) == tasks, f"Asked for {tasks} {role} tasks, got {len(drawn)}."
            torch.testing.assert_close(vars(drawn), vars(again), msg="Draws must use rng alone.")
            items[role] = set()
            for task in drawn:
                support, query = _items(task.support_x), _items(task.query_x)
                assert not support & query, f"A {role} task has an item in its support and query."
                items[role] |= query
        tested = items.pop("test")
        assert not any(tested & used for used in items.values()), "Test items reach training."


def check_backbone(backbone: Backbone, sampler: Sampler, data: Any) -> None:
    """Check that `build` gives fresh models, and that one can be attacked and meta-trained."""
    split = sampler.splits(data, np.random.default_rng(0))[0]
    with seeded(0):
        inputs = backbone.prepare(data)
        model, other = (backbone.build(inputs, split.outputs) for _ in range(2))
        shared = {id(p) for p in model.parameters()} & {id(p) for p in other.parameters()}
        assert not shared, "build() must return a fresh model each time."
        tasks = look_up(inputs, suited(split.train, inputs)(3, np.random.default_rng(0)))
        AdversarialAdapter(MAML(model, 0.01), split.loss).backward(tasks)
    slopes = [weight.grad for weight in model.parameters() if weight.grad is not None]
    assert any(slope.any() for slope in slopes), "No parameter gets a meta-gradient."


def _under(seed: int, source: Callable[..., Tasks], count: int) -> Tasks:
    with seeded(seed):
        return source(count, np.random.default_rng(0))


def _items(x: Tensor) -> set[bytes]:
    return {row.numpy().tobytes() for row in x}
