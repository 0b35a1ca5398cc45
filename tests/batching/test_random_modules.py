"""Seeded random modules: every path gives the loop's answers, also after the module changes."""

import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import robustopt as ro
from reference import gradient, random_tasks

pytestmark = pytest.mark.usefixtures("float64")

GAIN = 1.0
WAYS = 3

SPELLINGS = {
    "F.linear": F.linear,
    "matmul": lambda x, weight, bias: x @ weight.T + bias,
    "addmm": lambda x, weight, bias: torch.addmm(bias, x, weight.t()),
    "einsum": lambda x, weight, bias: torch.einsum("ni,oi->no", x, weight) + bias,
    "from the left": lambda x, weight, bias: (weight @ x.T).T + bias,
}


class Spelled(nn.Linear):
    def __init__(self, inputs, outputs, spelling):
        super().__init__(inputs, outputs)
        self.spelling = spelling

    def forward(self, x):
        return SPELLINGS[self.spelling](x, self.weight, self.bias)


def linear(rng, inputs, outputs):
    if rng.random() < 0.4:
        return nn.Linear(inputs, outputs, bias=rng.random() < 0.7)
    return Spelled(inputs, outputs, rng.choice(list(SPELLINGS)))


class Block(nn.Module):
    """Two linear layers, a buffer and a plain attribute, joined by ``wiring(block, x)``."""

    def __init__(self, wiring, rng, width):
        super().__init__()
        self.a, self.b = linear(rng, width, width), linear(rng, width, width)
        self.wiring, self.factor = wiring, 0.8
        self.register_buffer("offset", torch.randn(width) / 4)

    def forward(self, x):
        return self.wiring(self, x)


def residual(block, x):
    return x + block.b(F.gelu(block.a(x)))


def in_place(block, x):
    y = F.leaky_relu(block.a(x), 0.2, inplace=True) * 0.5
    y += x
    return y


def without_gradients(block, x):
    with torch.no_grad():
        gate = block.a(x).sigmoid()
    return gate * block.b(x)


def attention(block, x):
    keys, values = (layer(x).view(len(x), 1, 2, -1) for layer in (block.a, block.b))
    return x + F.scaled_dot_product_attention(x.reshape(keys.shape), keys, values).flatten(1)


def halves(block, x):
    left, right = block.a(x).chunk(2, dim=1)
    return torch.cat([right.tanh(), left * right], 1)


def writes_a_buffer(block, x):
    if block.training:
        block.offset.lerp_(x.detach().mean(0), 0.1)
    return block.a(x).tanh()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.view_as(x)

    @staticmethod
    def backward(_context, slope):
        return -slope


def wired(wiring):
    return partial(Block, wiring)


def tied(rng, width):
    block = Block(residual, rng, width)
    block.b.weight = block.a.weight
    return block


def frozen(rng, width):
    block = Block(residual, rng, width)
    rng.choice([block, block.a, block.b.weight]).requires_grad_(False)
    return block


def hooked(rng, width):
    block = Block(residual, rng, width)
    if rng.random() < 0.5:
        block.a.register_forward_hook(lambda _layer, _inputs, output: output.sin())
    else:
        block.b.register_full_backward_pre_hook(lambda _layer, slopes: (-slopes[0],))
    return block


def normalised(norm):
    def build(rng, width):
        layer = norm(width)
        for weight in layer.parameters():
            nn.init.uniform_(weight, 0.5, 1)
        return nn.Sequential(linear(rng, width, width), layer, nn.Tanh())

    return build


def batch_norm(kind=nn.BatchNorm1d, **settings):
    # A few samples can have a tiny variance, which would magnify rounding errors.
    return partial(kind, eps=0.1, **settings)


BATCHED = {
    "plain": wired(lambda m, x: m.a(x).tanh()),
    "residual": wired(residual),
    "branches": wired(lambda m, x: m.a(x).sigmoid() * m.b(x)),
    "halves": wired(halves),
    "reuse": wired(lambda m, x: m.a(m.a(x).tanh())),
    "tie": tied,
    "transposed tie": wired(lambda m, x: m.a(x).tanh() @ m.a.weight),
    "weight read elsewhere": wired(lambda m, x: m.a(x) / m.a.weight.norm(dim=1)),
    "frozen": frozen,
    "in place": wired(in_place),
    "no_grad": wired(without_gradients),
    "detach": wired(lambda m, x: m.a(x) * m.b(x).detach().cos()),
    "attention": wired(attention),
    "mixes samples": wired(lambda m, x: m.a(x - 0.5 * x.mean(0))),
    "buffer": wired(lambda m, x: (m.a(x) + m.offset).tanh()),
    "attribute": wired(lambda m, x: m.factor * m.a(x)),
    "branch on an attribute": wired(lambda m, x: (m.a if m.factor < 1 else m.b)(x).tanh()),
    "branch on the mode": wired(lambda m, x: (m.a if m.training else m.b)(x).tanh()),
    "global": wired(lambda m, x: (GAIN * m.a(x)).tanh()),
    "LayerNorm": normalised(nn.LayerNorm),
    "GroupNorm": normalised(partial(nn.GroupNorm, 2, eps=0.1)),
    "BatchNorm": normalised(batch_norm()),
    "untracked BatchNorm": normalised(batch_norm(track_running_stats=False)),
}

MAY_LOOP = {
    "hook": hooked,
    "autograd.Function": wired(lambda m, x: Reversal.apply(m.a(x)).tanh()),
    "branch on a value": wired(lambda m, x: m.a(x) if m.b(x).sum() > 0 else m.b(x)),
    "writes a buffer": wired(writes_a_buffer),
    "checkpoint": wired(lambda m, x: checkpoint(residual, m, x, use_reentrant=False)),
}

BLOCKS = BATCHED | MAY_LOOP


def convolutional(rng, width):
    groups, padding = rng.choice([1, 2]), rng.choice([0, 1])
    body = nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=rng.choice([1, 2]), padding=1, groups=groups),
        rng.choice([nn.Identity, batch_norm(nn.BatchNorm2d), partial(nn.GroupNorm, 2)])(4),
        rng.choice([nn.Tanh, partial(nn.ELU, inplace=True)])(),
        nn.Conv2d(4, 3, rng.choice([1, 2]), padding=padding, bias=rng.random() < 0.5),
        rng.choice([nn.MaxPool2d, nn.AvgPool2d])(2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    return body.append(linear(rng, 3, width))


STEMS = {
    "narrow": ((5,), lambda rng, width: linear(rng, 5, width)),
    "wide": ((160,), lambda rng, width: linear(rng, 160, width)),
    "flattened": (
        (10, 16),
        lambda rng, width: nn.Sequential(nn.Flatten(), linear(rng, 160, width)),
    ),
    "convolution": ((2, 6, 6), convolutional),
    "tokens": (
        (3,),
        lambda rng, width: nn.Sequential(
            nn.Embedding(7, 4, padding_idx=0), nn.Flatten(), linear(rng, 12, width)
        ),
    ),
}

IN_SPAN = [None, None, ro.NormBall(radius=0.1, steps=1, step_size=1.0), ro.Wasserstein(steps=2)]
ADVERSARIES = [*IN_SPAN, ro.NormBall(radius=0.02, norm=torch.inf, steps=1)]


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        rng = random.Random(case.seed)
        self.stem = STEMS[case.stem][1](rng, case.width)
        self.blocks = nn.ModuleList(BLOCKS[name](rng, case.width) for name in case.blocks)
        self.head = linear(rng, case.width, WAYS)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@dataclass
class Case:
    seed: str
    stem: str
    width: int
    blocks: list
    adapted: list | None
    first_order: bool
    steps: int
    adversary: object
    query_adversary: object
    runs: int
    padded: bool
    flips_mode: bool

    @classmethod
    def draw(cls, seed, block, **fixed):
        rng = random.Random(seed)
        blocks = [block, *rng.choices(list(BATCHED), k=rng.randrange(3))]
        drawn = {
            "stem": rng.choice(list(STEMS)),
            "width": rng.choice([4, 6, 96]),
            "blocks": rng.sample(blocks, len(blocks)),
            "adapted": rng.choice([None, None, ["head"], ["blocks", "head"], ["stem", "head"]]),
            "first_order": rng.random() < 0.25,
            "steps": rng.choice([1, 2, 2]),
            "adversary": rng.choice(ADVERSARIES),
            "query_adversary": rng.choice(ADVERSARIES),
            "runs": rng.choice([1, 1, 1, 2]),
            "padded": rng.random() < 0.2,
            "flips_mode": rng.random() < 0.5,
        }
        # Tasks of unequal size run in groups, which independent runs and running means rule out.
        ordered = "BatchNorm" in blocks or drawn["runs"] > 1 or drawn["stem"] == "convolution"
        return cls(seed, **drawn | {"padded": drawn["padded"] and not ordered} | fixed)

    def learner(self):
        runs = [
            ro.MAML(Model(self), 0.05, self.first_order, adapted=self.adapted)
            for _ in range(self.runs)
        ]
        return runs[0] if self.runs == 1 else ro.Runs(runs)

    def tasks(self):
        tasks = random_tasks(2 + self.runs, 4, 5, STEMS[self.stem][0], WAYS)
        if self.stem == "tokens":
            tasks = tasks.map_inputs(lambda x: torch.randint(7, x.shape))
        if not self.padded:
            return tasks
        return ro.Tasks.pad(
            [part[index % 2 :] for part in task] for index, task in enumerate(tasks)
        )


def change(learner, case, patch):
    """Change everything that a path might have taken for a constant."""
    patch.setitem(globals(), "GAIN", 1.5)
    learner.train(not case.flips_mode)
    for layer in learner.modules():
        if isinstance(layer, Block):
            layer.factor, layer.offset = 1.2, layer.offset + 0.3
    for weight in learner.parameters():
        weight.data.mul_(0.9)


def answers(case, path):
    """Return the results of two rounds on a fresh module, which changes between them."""
    found = {}
    with ro.seeded(random.Random(case.seed).getrandbits(31)), pytest.MonkeyPatch.context() as patch:
        learner, batches = case.learner(), {"before": case.tasks(), "after": case.tasks()}
        robust = ro.AdversarialAdapter(
            learner,
            F.cross_entropy,
            steps=case.steps,
            adversary=case.adversary,
            query_adversary=case.query_adversary,
            attack_layer="stem.0" if case.stem == "tokens" else None,
            path=path,
        )
        for name, tasks in batches.items():
            if name == "after":
                change(learner, case, patch)
            found[name] = one_round(learner, robust, tasks)
    return found


def one_round(learner, robust, tasks):
    found = {}
    found["gradient"] = gradient(learner, lambda: found.update(loss=robust.backward(tasks)))
    found["outputs"] = robust.predict(tasks)
    return found | {name: buffer.clone() for name, buffer in learner.named_buffers()}


def assert_paths_agree(case, required):
    """Hold every path to the loop. Those that are not required may refuse instead."""
    expected = answers(case, "loop")
    assert expected["before"]["gradient"].norm() > 1e-6
    for path in None, "stacked", "span":
        try:
            actual = answers(case, path)
        except ValueError as error:
            if path in (None, *required) or f"path={path!r} is not possible" not in str(error):
                raise
            continue
        torch.testing.assert_close(
            actual, expected, rtol=1e-7, atol=1e-9, msg=lambda m, p=path: f"{p}: {case}\n{m}"
        )


@pytest.mark.parametrize("width", [4, 96])
@pytest.mark.parametrize("block", BATCHED)
def test_an_ordinary_module_runs_batched_and_equals_the_loop(block, width):
    assert_paths_agree(Case.draw(f"{block} {width}", block, width=width), ["stacked"])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("block", MAY_LOOP)
def test_an_unusual_module_equals_the_loop_on_every_path_that_accepts_it(block, seed):
    assert_paths_agree(Case.draw(f"{block} {seed}", block), [])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("stem", ["wide", "flattened"])
def test_a_module_that_starts_with_a_wide_layer_runs_in_the_span(stem, seed):
    rng = random.Random(f"{stem} span {seed}")
    attacks = {name: rng.choice(IN_SPAN) for name in ("adversary", "query_adversary")}
    case = Case.draw(
        f"{stem} {seed}", rng.choice(list(BATCHED)), stem=stem, width=6, adapted=None, **attacks
    )
    assert_paths_agree(case, ["stacked", "span"])
