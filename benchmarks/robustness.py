"""What the wrappers and the default graph model buy under attack, on paired episodes."""

import click
import numpy as np

import robustopt as ro
import robustopt_graph as graph
from cells import CELLS, TITLES, configured, shown
from timing import table


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.option("--normalize", type=click.Choice(["rows", "centred"]), default="rows")
def sgc(normalize):
    """Meta-SGC, clean / under an l2 attack of 5% on the queries."""
    found, attack = [], {"attacked": ro.AttackedAccuracy(radius=0.05)}
    for each in CELLS:
        config = configured("hardened", *each, normalize=normalize)
        paper = configured("reference", *each, normalize=normalize)
        paper = paper.replace(methods=["robust"], training=config.training)
        scores = config.run(attack).scores | {"support alone": paper.run(attack).scores["robust"]}
        found.append({name: np.stack(list(pair.values())) for name, pair in scores.items()})

    def row(name):
        means = np.array([cell[name].mean(axis=(1, 2)) for cell in found])
        return [name, *("{:.1f} / {:.1f}".format(*pair) for pair in [*means, means.mean(0)])]

    rows = map(row, ("untrained", "meta-sgc", "support alone", "robust"))
    gains = [cell["robust"] - cell["meta-sgc"] for cell in found]
    last = [" / ".join(shown(scores, "+.1f") for scores in pair) for pair in gains]
    mean = "{:+.1f} / {:+.1f}".format(*np.mean([pair.mean(axis=(1, 2)) for pair in gains], axis=0))
    table(["Method", *TITLES, "mean"], [*rows, ["robust − meta-sgc", *last, mean]])


@main.command()
@click.option("--plot", type=click.Path(), help="Draw the loss surface and the learning curves.")
def sam(plot):
    """Sharpness and accuracy of Meta-SGC on Cora, by the chance of a sharpness-aware update."""
    config = configured("reference", "cora", 1)
    plain = config.rows()["meta-sgc"].replace(training=config.training.replace(steps=300))
    methods = {f"η = {p}": plain.replace(sharpness={"probability": p}) for p in (0, 0.01, 0.1, 1)}
    measures = {f"sharpness={r}": ro.Sharpness(radius=r) for r in (-0.1, -0.05, 0.05, 0.1)}
    parts = (
        ro.build(f"{part}s", getattr(config, part)) for part in ("dataset", "backbone", "sampler")
    )
    report = ro.compare(*parts, methods, measures=measures)
    first = report.scores["η = 0"]

    def cells(scores, measure, digits):
        gain = scores[measure] - first[measure]
        return shown(scores[measure], f".{digits}f"), shown(gain, f"+.{digits}f")

    rows = [
        [name, *cells(scores, "accuracy", 1), *cells(scores, "sharpness=0.05", 4)]
        for name, scores in report.scores.items()
    ]
    table(["", "Accuracy", "Change", "Rise in loss at 0.05", "Change"], rows)
    if plot:
        ro.plot(report, plot)


@main.command()
@click.argument("datasets", nargs=-1, required=True)
@click.option("--plot", type=click.Path(), help="Draw the curves of the first graph.")
def default(datasets, plot):
    """The baseline / the default graph model, and the paired gain."""
    columns = []
    for name in datasets:
        data = graph.load_dataset(name)
        report = graph.evaluate(data, robustness=True, episodes=50)
        if plot and not columns:
            ro.plot(ro.Report(report.scores), plot)
        pairs = {
            measure: (report.scores["baseline"][measure], scores)
            for measure, scores in report.scores["default"].items()
            if not measure.startswith("by ")
        }
        few = graph.Episodes(queries=10, max_splits=6)
        hit = graph.evaluate(data, few, edge_attack=True, episodes=50).scores
        for measure in "accuracy", "adversarial flips=0.05":
            pairs[f"{measure}, 6 pairs"] = hit["baseline"][measure], hit["default"][measure]
        wrong = {"wrong labels=1": ro.MislabelledAccuracy()}
        five = graph.evaluate(data, graph.Episodes(shots=5, queries=10), measures=wrong).scores
        pairs["1 wrong label in 5 shots"] = [
            five[m]["wrong labels=1"] for m in ("baseline", "default")
        ]
        columns.append(
            {
                m: f"{a.mean():.1f} / {b.mean():.1f}, {shown(b - a, '+.1f')}"
                for m, (a, b) in pairs.items()
            }
        )
    table(["Measure", *datasets], [[m, *(column[m] for column in columns)] for m in columns[0]])


if __name__ == "__main__":
    main()
