"""Time every possible path beside the loop, on few tasks, where the choice is hardest."""

from functools import partial

import click
import torch

import robustopt as ro
from any_model import MODELS, TextCNN
from timing import race, table
from works import Transformer, conv4, one_shot, regression, two_layers


def works(count):
    for kind, shape in MODELS.items():
        work = one_shot(kind(), shape, count, 3)
        if kind is TextCNN:
            work.tasks = work.tasks.map_inputs(lambda x: (5000 * x).long())
        yield kind.__name__, work
    yield "Conv4", conv4(count)
    yield "Sine MLP", regression(count, (1, 40, 40, 1), 10, 10, 5)
    yield "Sine MLP, one step", regression(count, (1, 40, 40, 1), 10, 10, 1)
    yield "Wide MLP", regression(count, (64, 256, 256, 64), 100, 100, 3)
    yield "meta-tail2vec", regression(count, (128, 1024, 128), 5, 1, 5)
    yield "Two layers", one_shot(two_layers(sequential=False).model, (3703,), count, 3)
    yield "Transformer", one_shot(Transformer(), (10, 384), count, 1)


def adapters(work):
    """Return an adapter for the default choice, and for each path that is possible."""
    found = {}
    for path in None, "loop", "stacked", "span":
        maml = ro.MAML(work.model, work.lr)
        robust = ro.AdversarialAdapter(maml, work.loss, steps=work.steps, adversary=None, path=path)
        try:
            robust.backward(work.tasks)
        except ValueError:
            continue
        found[path] = robust
    return found


def row(name, work, seconds):
    found = adapters(work)
    runners = {path: partial(each.backward, work.tasks) for path, each in found.items() if path}
    times, chosen = race(runners, seconds), found[None].explain(work.tasks).kind
    speeds = (f"{times['loop'] / times[p]:.2f}x" if p in times else "" for p in ("stacked", "span"))
    return name, len(work.tasks), *speeds, chosen, f"{min(times.values()) / times[chosen]:.0%}"


@click.command(help=__doc__)
@click.option("--seconds", default=0.5, show_default=True, help="Time spent on each row.")
def main(seconds):
    torch.set_num_threads(1)
    with ro.seeded(0):
        rows = (row(*work, seconds) for count in (1, 2, 4) for work in works(count))
        table(["Model", "Tasks", "Stacked", "Span", "Chosen", "Share of the best speed"], rows)


if __name__ == "__main__":
    main()
