"""Trains several methods on every split and tests them on the same episodes."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from robustopt._torch.borrowing import seeded
from robustopt._torch.devices import available, threads_for
from robustopt._torch.distributed import rank_and_size
from robustopt._torch.trees import tensors
from robustopt.adapter import AdversarialAdapter
from robustopt.algorithms.runs import Runs
from robustopt.experiments.evaluation import headline, score
from robustopt.experiments.measures import Measure, class_mean_accuracy, takes_indices
from robustopt.experiments.memory import Affordable
from robustopt.experiments.methods import Method
from robustopt.experiments.parts import Backbone, Sampler, Source, Split, look_up, suited
from robustopt.experiments.report import Report
from robustopt.experiments.training import meta_train
from robustopt.extension.discovery import registry
from robustopt.sharpness import SharpnessMetaOptimizer
from robustopt.tasks import Tasks, as_batch

_SPLITS, _MODELS, _TRAIN, _VALIDATION, _TEST, _NOISE, _HELD_OUT = range(7)
"""The independent random streams of an experiment."""

_SIGNS = {"accuracy": 1, "loss": -1}


def compare(
    data: Any,
    backbone: Backbone,
    sampler: Sampler,
    methods: Mapping[str, Method],
    *,
    episodes: int = 200,
    measures: Mapping[str, Measure] | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    output: Path | str | None = None,
    about: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Report:
    """Meta-train each method on each of the sampler's splits, and test it.

    All methods get the same initial weights, training tasks and test episodes, and a method's
    splits train together in one batch. Where ``torch.distributed`` is initialised, the processes
    share each update's tasks. Validation tasks steer the optimizer and choose the weights to keep.
    Where the inputs are real numbers with one label each, the report also has the accuracy of the
    nearest class mean, which needs no training.

    Args:
        data: What the backbone and the sampler read.
        backbone: Prepares the inputs and builds the models.
        sampler: Divides the data and draws tasks.
        methods: The rows, by name. The first is the baseline of the paired gains.
        episodes: Test tasks for each split.
        measures: What to report besides accuracy, or besides the loss if targets are real numbers.
        seed: Decides everything random.
        device: Where to compute.
        output: A folder for each method's checkpoint and log. Runs found there are resumed.
        about: Settings behind the data, which a resumed run must share.
        progress: Show progress bars on stderr.
    """
    device = available(device)
    if output is not None and len({str(folder_of(output, n)).lower() for n in methods}) < len(
        methods
    ):
        raise ValueError(f"Some of the methods {[*methods]} would share a folder. Rename them.")
    splits = sampler.splits(data, _stream(seed, _SPLITS))
    with seeded(seed):
        inputs = backbone.prepare(data)
    inputs = inputs.to(device) if isinstance(inputs, Tensor) else inputs
    experiment = _Experiment(data, backbone, inputs, splits, seed, device)
    first = experiment.headline(next(iter(methods.values())))
    chosen = {**first, **(measures or {})}
    report = Report()
    for name, method in methods.items():
        folder = None if output is None else folder_of(output, name)
        settings = {} if output is None else experiment.settings(sampler, method, about)
        with threads_for(experiment.operations(method)):
            adapters, history = experiment.train(
                method, folder, settings, name if progress else None
            )
            slow = tqdm(
                chosen.items(),
                f"testing {name}",
                leave=False,
                disable=not progress or None,
                delay=2,
            )
            scores = {key: experiment.score(adapters, _TEST, episodes, each) for key, each in slow}
        report.learners[name] = [adapter.learner for adapter in adapters]
        report.history[name] = history
        report.scores[name] = {key: s for key, s in scores.items() if not np.isnan(s).all()}
    if "accuracy" in first:
        report.baselines = {
            n: s for n, s in experiment.baselines(episodes).items() if n not in methods
        }
    return report


def folder_of(output: Path | str, method: str) -> Path:
    return Path(output, re.sub(r"[^\w.=+-]", "_", method))


@dataclass(frozen=True)
class _Experiment:
    data: Any
    backbone: Backbone
    inputs: Any
    splits: Sequence[Split]
    seed: int
    device: torch.device | str
    buffers: dict[Any, Tensor] = field(default_factory=dict)

    def headline(self, method: Method) -> dict[str, Measure]:
        split = self.splits[0]
        adapter = AdversarialAdapter(
            self._learner(method, 0), split.loss, adversary=None, path="loop"
        )
        return headline(adapter, self._ready(self._draw(split.train, 1, _TRAIN)))

    def operations(self, method: Method) -> float:
        """Estimate the multiplications in one pass over one split's batch of tasks."""
        task = look_up(self.inputs, self._draw(self.splits[0].train, 1, _TRAIN))
        samples = sum(each.shape[1] for each in tensors(task.support_y, task.query_y))
        weights = sum(weight.numel() for weight in self._learner(method, 0).parameters())
        entries = sum(each.numel() for each in tensors(task.support_x, task.query_x))
        return method.training.tasks * max(weights * samples, 50 * entries)

    def train(
        self, method: Method, output: Path | None, settings: dict[str, str], label: str | None
    ) -> tuple[list[AdversarialAdapter], list[dict[str, Any]]]:
        """Return a trained adapter for each split, and the log."""
        training, loss = method.training, self.splits[0].loss
        rank, processes = rank_and_size()
        if training.tasks % processes:
            raise ValueError(f"tasks={training.tasks} cannot be shared by {processes} processes.")
        trained = self.splits[:1] if all(split.shared for split in self.splits) else self.splits
        runs = Runs(self._learner(method, index) for index in range(len(trained)))
        together = AdversarialAdapter(runs, loss, **method.adaptation)
        adam = torch.optim.AdamW(
            runs.parameter_groups(), training.lr, weight_decay=training.weight_decay, fused=True
        )
        sharpness = {"seed": self.seed, **method.sharpness}
        optimizer = SharpnessMetaOptimizer(
            adam, per_group=True, distributed=processes > 1, **sharpness
        )

        def draw(stream: int, step: int) -> Tasks:
            sources: list[Any] = [s.train if stream == _TRAIN else s.validation for s in trained]
            batches = [
                self._draw(source, training.tasks, stream, index, step)
                for index, source in enumerate(sources)
            ]
            mine = [batch[rank::processes] for batch in batches] if processes > 1 else batches
            torch.manual_seed(self._seed(_NOISE, step, rank))
            return self._ready(Tasks.cat(mine))

        @cache
        def adapters() -> list[AdversarialAdapter]:
            # They are built late, because a resumed run brings its own settings.
            return [AdversarialAdapter(run, loss, **together.settings) for run in runs]

        ((name, measure),) = self.headline(method).items()
        measure, sign = (method.selection, 1) if method.selection else (measure, _SIGNS[name])

        def validate() -> Sequence[float]:
            scores = self.score(adapters(), _VALIDATION, training.validation_tasks, measure)
            return list(sign * scores.mean(axis=1))

        selects = training.steps and all(split.validation for split in self.splits)
        with seeded(self.seed):
            history = meta_train(
                together,
                optimizer,
                partial(draw, _TRAIN),
                steps=training.steps,
                held_out=partial(draw, _HELD_OUT) if selects else None,
                validate=validate if selects else None,
                validate_every=training.validate_every,
                output=output,
                settings=settings,
                migrate=lambda saved: registry().hook.robustopt_migrate(
                    checkpoint=saved, data=self.data, backbone=self.backbone
                ),
                label=label,
            )
        return adapters() * (len(self.splits) // len(trained)), history

    def score(
        self, adapters: Sequence[AdversarialAdapter], stream: int, count: int, measure: Measure
    ) -> np.ndarray:
        """Return the ``[splits, count]`` scores on the validation or the test tasks."""
        rows, ready = [], (lambda tasks: tasks) if takes_indices(measure) else self._ready
        for index, (adapter, split) in enumerate(zip(adapters, self.splits, strict=False)):
            source = split.test if stream == _TEST else split.validation
            assert source is not None
            tasks = self._draw(source, count, stream, index)
            rows.append(score(adapter, tasks, measure, self._seed(stream, index), ready))
        return np.stack(rows)

    def baselines(self, count: int) -> dict[str, np.ndarray]:
        """Score the nearest class mean on the test tasks, if their inputs allow it."""
        rows = []
        for index, split in enumerate(self.splits):
            tasks = self._draw(split.test, count, _TEST, index)
            parts = (self._ready(tasks[start : start + 50]) for start in range(0, count, 50))
            rows.append(torch.cat([class_mean_accuracy(part).cpu() for part in parts]))
            if rows[-1].isnan().all():
                return {}
        return {"class mean": torch.stack(rows).double().numpy()}

    def settings(self, sampler: Sampler, method: Method, about: Any) -> dict[str, str]:
        """Describe what a resumed run must share with the saved one. It may train for longer."""
        first = look_up(self.inputs, self._draw(self.splits[0].train, 4, _TRAIN))
        found = {"backbone": self.backbone, "sampler": sampler, "seed": self.seed}
        found |= {"learner": method.learner, "data": _digest(first)}
        for section in ("adaptation", "sharpness", "training"):
            found |= {
                f"{section}.{key}": value for key, value in dict(getattr(method, section)).items()
            }
        found["settings given"] = sorted(key for key in found if not key.startswith("training."))
        del found["training.steps"]
        found |= {"data, in detail": _checksum(self.inputs, first), **(about or {})}
        return {key: re.sub(r" at 0x\w+", "", repr(value)) for key, value in found.items()}

    def _learner(self, method: Method, index: int) -> Any:
        # Training holds a weight, its gradient, two moments and the best one so far.
        with seeded(self._seed(_MODELS, index)), Affordable(5 * len(self.splits)):
            model = self.backbone.build(self.inputs, self.splits[index].outputs)
            return method.learner(model).to(self.device)

    def _draw(self, source: Source, count: int, *keys: int) -> Tasks:
        return as_batch(suited(source, self.inputs)(count, _stream(self.seed, *keys)))

    def _ready(self, tasks: Tasks) -> Tasks:
        if isinstance(self.inputs, Tensor):
            return look_up(self.inputs, tasks.to(self.device), self.buffers)
        return look_up(self.inputs, tasks).to(self.device)

    def _seed(self, *keys: int) -> int:
        return int(_stream(self.seed, *keys).integers(2**31))


def _stream(*keys: int) -> np.random.Generator:
    return np.random.default_rng([len(keys), *keys])


def _digest(tasks: Tasks) -> str:
    """Summarise some tasks, coarsely enough that another machine's rounding agrees."""
    plain = [value for value in vars(tasks).values() if isinstance(value, Tensor)]
    summary = [(list(t.shape), f"{t.cpu().double().abs().sum():.3g}") for t in plain]
    return hashlib.sha256(repr(summary).encode()).hexdigest()[:12]


def _checksum(inputs: Any, tasks: Tasks) -> str:
    """Weigh the data by a fixed pattern, which notices a change that leaves its sum alone."""
    total = 0.0
    for tensor in tensors(inputs, vars(tasks)):
        if tensor.layout is torch.strided and tensor.ndim:
            sizes = tensor.detach()[:: 1 + tensor.numel() // 10**6].cpu().double().abs().flatten()
            total += float(sizes @ torch.arange(len(sizes), dtype=sizes.dtype).square().cos())
    return f"{total:.3g}"
