"""The meta-training loop: selection on validation tasks, checkpoints and a log."""

import copy
import csv
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from tqdm import tqdm

from robustopt._torch.borrowing import RandomState, generator_states, set_generator_states
from robustopt._torch.distributed import average_numbers, rank_and_size
from robustopt.adapter import AdversarialAdapter
from robustopt.algorithms.runs import Runs
from robustopt.experiments import checkpoint
from robustopt.experiments.files import atomic_write
from robustopt.experiments.measures import query_loss
from robustopt.extension.settings import Settings
from robustopt.objectives import BatchObjective, ModelLoss
from robustopt.sharpness import SharpnessMetaOptimizer
from robustopt.tasks import AnyTasks, Tasks, as_batch

M = TypeVar("M", bound=torch.nn.Module)
_COLUMNS = ("step", "loss", "validation", "radius")
_OBSERVE_EVERY = 10
_TOLERANCE = 0.05
"""The share by which an average's loss on one batch may exceed that of the live weights."""


class Training(Settings):
    """How long and how fast to meta-train.

    Attributes:
        steps: Number of meta-updates.
        tasks: Tasks in each update, for each split.
        lr: Adam's learning rate.
        weight_decay: Its decoupled weight decay, as in AdamW.
        validate_every: Steps between validations, checkpoints and rows of the log.
        validation_tasks: Tasks in each validation, for each split.
    """

    steps: NonNegativeInt = 200
    tasks: PositiveInt = 5
    lr: PositiveFloat = 0.003
    weight_decay: NonNegativeFloat = 0.0
    validate_every: PositiveInt = 25
    validation_tasks: PositiveInt = 100


def meta_train(
    adapter: AdversarialAdapter,
    optimizer: SharpnessMetaOptimizer,
    draw: Callable[[int], AnyTasks],
    *,
    steps: int,
    held_out: Callable[[int], AnyTasks] | None = None,
    validate: Callable[[], Sequence[float]] | None = None,
    validate_every: int = 25,
    output: Path | str | None = None,
    settings: dict[str, str] | None = None,
    migrate: checkpoint.Migrate | None = None,
    label: str | None = None,
) -> list[dict[str, Any]]:
    """Meta-train, and leave each run with the weights that validated best.

    The candidates are the live and the averaged weights at each validation, step 0 included.
    Without ``validate`` a run ends with its averaged weights, unless the last step's tasks show
    that they lag behind the live ones.

    Args:
        adapter: The wrapped learner, or wrapped `Runs`.
        optimizer: Updates its parameters.
        draw: Returns the tasks of a step. If they depend on nothing else, a resumed run equals an
            uninterrupted one bit for bit. Under ``torchrun`` it returns this process's tasks.
        steps: Number of updates.
        held_out: Like ``draw``, but from the validation classes. Every tenth step, the query loss
            on these tasks and on the training tasks goes to the optimizer's ``observe``.
        validate: Returns a score for each run; higher is better.
        validate_every: Steps between validations, checkpoints and rows of the log.
        output: A folder for ``checkpoint.pt`` and ``metrics.csv``. A run found there is resumed,
            and the settings that the wrappers were not given become those that it began with.
        settings: What a resumed run must have in common with the saved one.
        migrate: Updates a checkpoint of an earlier release in place, before it is compared.
        label: Names the progress bar; without one there is no bar.

    Returns:
        The log: the step, the mean loss since the row before, the mean validation score, and the
        mean radius of the sharpness-aware updates, in which an ordinary update counts as 0.
    """
    file = None if output is None else Path(output, "checkpoint.pt")
    leader = rank_and_size()[0] == 0
    with checkpoint.claimed(file.parent) if file and leader else nullcontext():
        trainer = _Trainer(adapter, optimizer, held_out, validate)
        if file and file.exists():
            trainer.resume(checkpoint.load(file, settings or {}, migrate))
            if trainer.step > steps:
                raise ValueError(f"{file} is at step {trainer.step}, past steps={steps}.")

        def review(step: int) -> None:
            trainer.review(step)
            if file and leader:
                checkpoint.save(file, settings or {}, trainer.state())
                _write_log(file.with_name("metrics.csv"), trainer.history)

        if not trainer.history:
            review(0)
        done = trainer.step
        # With None, the bar shows only on a terminal.
        hidden = label is None or not leader or done == steps or None
        for step in tqdm(range(done + 1, steps + 1), label, steps, initial=done, disable=hidden):
            trainer.update(step, draw, is_last=step == steps)
            if step % validate_every == 0 or step == steps:
                review(step)
        for run, (_, state) in zip(trainer.runs, trainer.best, strict=True):
            if state is not None:
                run.load_state_dict(state)
        return trainer.history


class _Trainer:
    """The state of `meta_train`: its log, and each run's best score with its weights."""

    def __init__(
        self,
        adapter: AdversarialAdapter,
        optimizer: SharpnessMetaOptimizer,
        held_out: Callable[[int], AnyTasks] | None,
        validate: Callable[[], Sequence[float]] | None,
    ) -> None:
        self.adapter, self.optimizer = adapter, optimizer
        self.held_out, self.validate = held_out, validate
        learner = adapter.learner
        self.runs = list(learner) if isinstance(learner, Runs) else [learner]
        self.best: list[tuple[float, Any]] = [(-math.inf, None)] * len(self.runs)
        self.history: list[dict[str, Any]] = []
        self._losses: list[Tensor] = []
        self._radii: list[float] = []

    @property
    def step(self) -> int:
        return self.history[-1]["step"]

    def update(self, step: int, draw: Callable[[int], AnyTasks], is_last: bool) -> None:
        optimizer, chosen = self.optimizer, self.optimizer.settings
        steers = chosen["probability"] != 0 and None in (chosen["radius"], chosen["probability"])
        # The held-out loss comes first, at the same weights as the training loss.
        observes = self.held_out is not None and steers and step % _OBSERVE_EVERY == 1
        unseen = self._query_losses(self.held_out(step)) if self.held_out and observes else None
        tasks = as_batch(draw(step))
        keeps = self._averages_to_keep(tasks) if is_last else []
        if self.validate is None:  # What an earlier last step kept is out of date.
            self.best = [(-math.inf, None)] * len(self.runs)
        self._radii.append(optimizer.radius * optimizer.probability)
        # The update's own outputs give the training loss, where they are all that it needs.
        is_read = isinstance(self.adapter.loss, ModelLoss) or tasks.is_ragged
        seen = self._query_losses(tasks) if observes and is_read else None
        if observes and seen is None:
            loss, outputs = optimizer.step(
                lambda: self.adapter.backward(tasks, return_outputs=True)
            )
            seen = self._by_run(
                BatchObjective(self.adapter.loss, tasks.query_y, tasks.query_mask).each(outputs)
            )
        else:
            loss = optimizer.step(lambda: self.adapter.backward(tasks))
        if seen is not None and unseen is not None:
            optimizer.observe(*(x if optimizer.per_group else x.mean() for x in (seen, unseen)))
        self._losses.append(loss)
        if keeps:
            with optimizer.averaged():
                for index in keeps:
                    self.best[index] = -math.inf, copy.deepcopy(self.runs[index].state_dict())

    def review(self, step: int) -> None:
        """Validate, and add a row to the log."""
        loss = torch.stack(self._losses).mean().item() if self._losses else None
        if loss is not None and not math.isfinite(loss):
            raise FloatingPointError(f"Training diverged by step {step}; lower the rates.")
        scores = self._validated()
        if scores and step and self.optimizer.average:
            with self.optimizer.averaged():
                scores = list(map(max, scores, self._validated()))
        means = [fmean(each) if each else None for each in (scores, self._radii)]
        self.history.append(dict(zip(_COLUMNS, (step, loss, *means), strict=True)))
        self._losses, self._radii = [], []

    def state(self) -> dict[str, Any]:
        return {
            "learner": self.adapter.learner.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "best": self.best,
            "history": self.history,
            "random": generator_states(),
            "defaults": checkpoint.defaults(self.adapter, self.optimizer),
        }

    def resume(self, saved: dict[str, Any]) -> None:
        self.best, self.history = saved["best"], saved["history"]
        checkpoint.restore_defaults(saved["defaults"]["adaptation"], self.adapter)
        checkpoint.restore_defaults(saved["defaults"]["sharpness"], self.optimizer)
        self.adapter.learner.load_state_dict(saved["learner"])
        self.optimizer.load_state_dict(saved["optimizer"])
        set_generator_states(saved["random"])

    def _validated(self) -> list[float]:
        """Score the weights as they are, and keep those that are a run's best."""
        scores = [] if self.validate is None else [float(score) for score in self.validate()]
        for index, score in enumerate(scores):
            if score > self.best[index][0]:
                self.best[index] = score, copy.deepcopy(self.runs[index].state_dict())
        return scores

    def _averages_to_keep(self, fresh: Tasks) -> list[int]:
        """Without validation, return the runs whose average is not clearly the worse."""
        if self.validate is not None or not self.optimizer.average or fresh.query_y is None:
            return []
        with RandomState():
            live = self._query_losses(fresh)
        with RandomState(), self.optimizer.averaged():
            excess = self._query_losses(fresh) - live - _TOLERANCE * live.abs()
        return (average_numbers(excess, excess.device) <= 0).nonzero().flatten().tolist()

    def _query_losses(self, tasks: AnyTasks) -> Tensor:
        return self._by_run(query_loss(self.adapter, tasks))

    def _by_run(self, losses: Tensor) -> Tensor:
        return losses.detach().view(len(self.runs), -1).mean(1)


def load_best(folder: Path | str, learner: M, split: int = 0) -> M:
    """Give a learner a stored run's best weights, or else its last ones.

    Args:
        folder: Where `meta_train` wrote, or the folder of one method of `compare`.
        learner: A learner like the trained one.
        split: Which of the runs that trained together.
    """
    saved = checkpoint.load(Path(folder, "checkpoint.pt"), {})
    if not 0 <= split < len(saved["best"]):
        raise ValueError(f"split must be below {len(saved['best'])}, the runs in {folder}.")
    state = saved["best"][split][1]
    if state is None:
        last, prefix = saved["learner"], f"{split}."
        own = {key.removeprefix(prefix): last[key] for key in last if key.startswith(prefix)}
        state = last if last.keys() == learner.state_dict().keys() else own
    learner.load_state_dict(state)
    return learner


def _write_log(path: Path, history: list[dict[str, Any]]) -> None:
    with atomic_write(path) as draft, draft.open("w", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        writer.writerows(history)
