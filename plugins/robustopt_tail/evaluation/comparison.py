"""Scores several methods on the same base embeddings, seed by seed."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
from tqdm import tqdm

import robustopt as ro
from robustopt_io import Graph
from robustopt_tail.evaluation.classification import score_classes
from robustopt_tail.evaluation.datasets import Benchmark
from robustopt_tail.evaluation.links import HeldOutLinks
from robustopt_tail.problem import Base, Method, Problem, Similarity

_LABELLED, _DRAWS = 100, 20


def compare(
    benchmark: Benchmark,
    base: Base,
    methods: Mapping[str, Method],
    *,
    task: Literal["classification", "links"] = "classification",
    similarity: Similarity = "cosine",
    features: bool = False,
    other_bases: Mapping[str, Base] | None = None,
    seeds: Iterable[int] = range(5),
    cache: Path | None = None,
) -> ro.Report:
    """Embed a graph, refine the frozen vectors by each method, and score every result alike.

    Methods see the links and the vectors, and never a label or a held-out link. Classification
    is scored on all tails by a model that is fitted on all heads. If the benchmark has test nodes,
    they are scored too, by models fitted on 100 other nodes, 20 times over.

    Args:
        benchmark: The graph and its labels.
        base: Embeds the graph. Its row, ``Base``, is the baseline of the paired gains.
        methods: The other rows, by name.
        task: What to measure.
        similarity: How links are ranked.
        features: Show the methods the graph's features too.
        other_bases: Rows that embed the graph afresh, such as the Biased walk baseline.
        seeds: Each decides an embedding, the held-out links and the training nodes.
        cache: A folder that keeps the base embeddings between runs.
    """
    if task not in ("classification", "links"):
        raise ValueError(f"task must be 'classification' or 'links', not {task!r}.")
    if features and benchmark.graph.features is None:
        raise ValueError("The graph has no features to show. Leave features=True out.")
    found: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for seed in tqdm(seeds, task, disable=None):
        graph, score = _protocol(benchmark, task, similarity, seed)
        bases = {"Base": base, **(other_bases or {})}
        rows = {name: _embedded(each, graph, seed, cache) for name, each in bases.items()}
        problem = Problem(
            graph.adjacency, rows["Base"], features=graph.features if features else None
        )
        rows |= {name: problem.with_tails(each(problem, seed)) for name, each in methods.items()}
        for name, x in rows.items():
            for measure, value in score(x).items():
                found[name][measure].append([value])
    return ro.Report(
        {name: {k: np.array(v) for k, v in row.items()} for name, row in found.items()}
    )


def _protocol(
    benchmark: Benchmark, task: str, similarity: Similarity, seed: int
) -> tuple[Graph, Callable[[np.ndarray], dict[str, float]]]:
    if task == "classification":
        return benchmark.graph, partial(_classify, benchmark, seed)
    held = HeldOutLinks.of(benchmark.graph, np.random.default_rng([1, seed]))
    return held.graph, partial(held.score, similarity=similarity)


def _classify(benchmark: Benchmark, seed: int, x: np.ndarray) -> dict[str, float]:
    scores, problem = {}, Problem(benchmark.graph.adjacency, x)
    if (test := benchmark.test) is not None:
        rng, others = np.random.default_rng([2, seed]), np.delete(np.arange(len(x)), test)
        trains = (rng.permutation(others)[:_LABELLED] for _ in range(_DRAWS))
        draws = [score_classes(x, benchmark.labels, train, test) for train in trains]
        scores = {f"{key}, test nodes": fmean(d[key] for d in draws) for key in draws[0]}
    tails = score_classes(x, benchmark.labels, problem.heads, problem.tails)
    return scores | {f"{key}, all tails": value for key, value in tails.items()}


def _embedded(base: Base, graph: Graph, seed: int, cache: Path | None) -> np.ndarray:
    if cache is None:
        return base(graph, seed)
    key = hashlib.sha256(repr((base, seed, len(graph))).encode())
    key.update(graph.edge_index.numpy().tobytes())
    path = Path(cache, f"{key.hexdigest()[:24]}.npy")
    if not path.exists():
        with ro.atomic_write(path) as draft:
            np.save(draft, base(graph, seed))
    return np.load(path)
