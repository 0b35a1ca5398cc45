"""The default refiner beside the untouched vectors and the neighbour mean, a row for each cell."""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import scipy.sparse as sp
from sklearn.decomposition import TruncatedSVD

import robustopt as ro
import robustopt_tail as tail

GRAPHS = "wiki", "email", "cora", "citeseer", "actor", "chameleon", "texas"
MEASURES = {
    "classification": ["accuracy, all tails"],
    "links": ["MRR", "hits@10", "recall@20"],
}


def reduced(matrix, seed):
    found = TruncatedSVD(128, random_state=seed).fit_transform(sp.csr_array(matrix))
    return found.astype(np.float32)


BASES = {
    "deepwalk": tail.DeepWalk(),
    "svd": lambda graph, seed: reduced(graph.adjacency, seed),
    "features": lambda graph, seed: reduced(graph.features, seed),
    "raw": lambda graph, seed: sp.csr_array(graph.features).toarray().astype(np.float32),
    "negatives": tail.DeepWalk(negatives=5),
    "sdne": tail.SDNE(),
    "arga": tail.ARGA(),
    "ddgcn": tail.DDGCN(),
}


def gain(report, name, measure):
    mean, half = ro.interval(report.scores[name][measure] - report.scores["Base"][measure])
    return f"{mean:+.1f}" + ("" if half is None else f" ± {half:.1f}")


@click.command(cls=ro.Command, help=__doc__, context_settings={"show_default": True})
@click.argument("graphs", nargs=-1)
@click.option(
    "--base", "bases", type=click.Choice(list(BASES)), multiple=True, default=list(BASES)[:3]
)
@click.option("--task", type=click.Choice(list(MEASURES)), default="classification")
@click.option("--similarity", type=click.Choice(["cosine", "dot"]), default="cosine")
@click.option("--seeds", default=3)
@click.option("--cache", type=Path, help="A folder that keeps the base embeddings.")
def main(graphs, bases, task, similarity, seeds, cache):
    repair = tail.Repair(objective=task, similarity=similarity)
    for name in graphs or GRAPHS:
        benchmark = tail.load_benchmark(name)
        featured = benchmark.graph.features is not None
        for base in bases:
            if base in ("features", "raw") and not featured:
                continue
            methods = {
                "mean": tail.Additive(),
                "refine": lambda problem, seed: repair(replace(problem, features=None), seed),
            }
            if featured and task == "classification":
                methods["with features"] = repair
            report = tail.compare(
                replace(benchmark, test=None),
                BASES[base],
                methods,
                task=task,
                similarity=similarity,
                features=featured,
                seeds=range(seeds),
                cache=cache if isinstance(BASES[base], ro.Settings) else None,
            )
            cells = [name, base]
            for measure in MEASURES[task]:
                cells.append(f"{report.scores['Base'][measure].mean():.1f}")
                cells += [gain(report, method, measure) for method in methods]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
