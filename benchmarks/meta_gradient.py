"""Time one second-order meta-gradient beside other libraries, on the same tasks."""

import copy
import sys
import time
from dataclasses import replace

import click
import torch
from learn2learn.vision.models import OmniglotCNN, OmniglotFC

import robustopt as ro
from peers import PEERS, covers, learn2learn_maml
from timing import peak_megabytes, race, table
from works import (
    Residual,
    Transformer,
    Work,
    conv4,
    meta_sgc,
    minilm,
    one_shot,
    regression,
    two_layers,
)

IMAGE = 1, 28, 28

WORKS = {
    "Meta-SGC, 32 tasks": lambda: meta_sgc(32, False),
    "Meta-SGC, 32 tasks, Wasserstein": lambda: meta_sgc(32, True),
    "Meta-SGC, 5 tasks": lambda: meta_sgc(5, False),
    "Meta-SGC, 5 tasks, Wasserstein": lambda: meta_sgc(5, True),
    "Meta-SGC, 1 task": lambda: meta_sgc(1, False),
    "Sine MLP, 25 tasks": lambda: regression(25, (1, 40, 40, 1), 10, 10, 5),
    "Sine MLP, 1 task": lambda: regression(1, (1, 40, 40, 1), 10, 10, 5),
    "Conv4, 32 tasks": lambda: conv4(32),
    "Conv4, 1 task": lambda: conv4(1),
    "meta-tail2vec, 4 tasks": lambda: regression(4, (128, 1024, 128), 5, 1, 5),
    "Wide MLP, 8 tasks of 100 samples": lambda: regression(8, (64, 256, 256, 64), 100, 100, 3),
    "Two layers as a class, 32 tasks": lambda: two_layers(sequential=False),
    "Two layers as a Sequential, 32 tasks": lambda: two_layers(sequential=True),
    "OmniglotFC, 32 tasks": lambda: one_shot(OmniglotFC(784, 5), IMAGE, 32, 5),
    "Residual MLP, 16 tasks": lambda: one_shot(Residual(), (384,), 16, 3),
    "Transformer, 4 tasks": lambda: one_shot(Transformer(), (10, 384), 4, 2),
    "OmniglotCNN, 32 tasks": lambda: one_shot(OmniglotCNN(), IMAGE, 32, 1),
    "OmniglotCNN head, 32 tasks": lambda: one_shot(OmniglotCNN(), IMAGE, 32, 5, head_only=True),
    "MiniLM head, 8 tasks": lambda: minilm(8, 5, lora=False),
    "MiniLM LoRA, 4 tasks": lambda: minilm(4, 2, lora=True),
}


def prepared(name, attacked, device) -> Work:
    with ro.seeded(0):
        work = WORKS[name]()
    if attacked:
        work = replace(
            work, adversary=ro.GradientStep(radius=0.04), attacked=True, queries_attacked=True
        )
    return replace(work, model=work.model.to(device), tasks=work.tasks.to(device))


def wrapped(work, **options):
    if work.head_only:
        maml = ro.MAML(work.model, work.lr, adapted=["classifier"])
    else:
        maml = learn2learn_maml(work)
    return ro.AdversarialAdapter(
        maml,
        work.loss,
        steps=work.steps,
        adversary=work.adversary if work.attacked else None,
        query_adversary=work.adversary if work.queries_attacked else None,
        attack_layer=work.attack_layer if work.attacked else None,
        **options,
    )


def batched(work):
    robust = wrapped(work)
    return lambda: robust.backward(work.tasks)


def compiled(work):
    robust, start = wrapped(work, compile=True), time.perf_counter()
    robust.backward(work.tasks)
    print(f"Compiled in {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    work.model.zero_grad()
    return lambda: robust.backward(work.tasks)


def own_loop(work):
    robust, tasks = wrapped(work), list(work.tasks)
    idle = ro.SharpnessMetaOptimizer(
        torch.optim.SGD(robust.parameters(), 0), probability=0, average=False
    )

    def run():
        for x, y, query_x, query_y in idle.replay(tasks):
            (robust.clone().adapt_to(x, y).meta_loss(query_x, query_y) / len(tasks)).backward()

    return run


def disagreeing(work, contenders):
    """Name the peers whose float64 gradient is not learn2learn's, and stop if ours is not."""
    floats = {
        k: v.double()
        for k, v in vars(work.tasks).items()
        if torch.is_tensor(v) and v.is_floating_point()
    }
    found = {}
    if isinstance(work.adversary, ro.GradientStep):
        # The peers are spared its two safeguards, so the gradients are compared without them.
        work = replace(work, adversary=ro.NormBall(radius=0.1, steps=1, step_size=1.0))
    for name, contender in contenders.items():
        exact = replace(
            work, model=copy.deepcopy(work.model).double(), tasks=replace(work.tasks, **floats)
        )
        trained = [weight for weight in exact.model.parameters() if weight.requires_grad]
        contender(exact)()
        found[name] = torch.cat([weight.grad.flatten() for weight in trained])
    exact = found["learn2learn"]
    wrong = [name for name in found if not (found[name] - exact).norm() <= 1e-8 * exact.norm()]
    if any(name not in PEERS for name in wrong):
        raise SystemExit(f"{wrong} disagree with learn2learn.")
    return wrong


def row(work, contenders, seconds, device):
    able = {key: make for key, make in contenders.items() if key not in PEERS or covers(key, work)}
    wrong = disagreeing(work, able)
    runners = {
        key: make(replace(work, model=copy.deepcopy(work.model))) for key, make in able.items()
    }
    times = race(runners, seconds, device)

    def cell(key):
        parts = [f"{1000 * times[key]:.1f} ms ({times['learn2learn'] / times[key]:.2f}x)"]
        parts.append(f"{peak_megabytes(runners[key], device):.0f} MB")
        if key in wrong:
            parts.append("other gradient")
        return ", ".join(parts)

    cells = [cell(key) if key in able else "" for key in contenders]
    return [wrapped(work).explain(work.tasks).kind, *cells]


@click.command(help=__doc__)
@click.option("--threads", default=1, show_default=True)
@click.option("--device", default="cpu", show_default=True)
@click.option("--seconds", default=5.0, show_default=True, help="Time spent on each row.")
@click.option("--only", default="", help="Run the rows whose names contain this.")
@click.option("--attacked", is_flag=True, help="The default adversary, on support and queries.")
@click.option("--brief", is_flag=True, help="Only learn2learn and the batched call.")
@click.option("--compile", "compiling", is_flag=True, help="Add compile=True.")
def main(threads, device, seconds, only, attacked, brief, compiling):
    torch.set_num_threads(threads)
    others = {**PEERS, "robustopt, own loop": own_loop}
    contenders = {"learn2learn": PEERS["learn2learn"]} if brief else others
    contenders |= {"robustopt": batched} | ({"robustopt, compiled": compiled} if compiling else {})
    # Under --attacked, a Wasserstein row would repeat the row above it.
    names = [name for name in WORKS if only in name and not (attacked and "Wasserstein" in name)]
    rows = (
        [name, *row(prepared(name, attacked, device), contenders, seconds, device)]
        for name in names
    )
    title = f"{'Attacked work' if attacked else 'Work'}, {device}, {threads} thread(s)"
    table([title, "Learner", *contenders], rows)


if __name__ == "__main__":
    main()
