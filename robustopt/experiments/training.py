"""The meta-training loop: selection on validation tasks, checkpoints and a log."""

import copy
import csv
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from tqdm import tqdm

from robustopt._torch.distributed import rank_and_size
from robustopt.adapter import AdversarialAdapter
from robustopt.algorithms.runs import Runs
from robustopt.experiments import checkpoint
from robustopt.experiments.files import atomic_write
from robustopt.extension.settings import Settings
from robustopt.sharpness import SharpnessMetaOptimizer
from robustopt.tasks import Tasks

M = TypeVar("M", bound=torch.nn.Module)
_COLUMNS = ("step", "loss", "validation")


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
    draw: Callable[[int], Tasks],
    *,
    steps: int,
    validate: Callable[[], Sequence[float]] | None = None,
    validate_every: int = 25,
    output: Path | str | None = None,
    settings: dict[str, str] | None = None,
    label: str | None = None,
) -> list[dict[str, Any]]:
    """Meta-train, and leave each run at its best validated step, which may be step 0.

    Args:
        adapter: The wrapped learner, or wrapped `Runs`.
        optimizer: Updates its parameters.
        draw: Returns the tasks of a step. If they depend on nothing else, a resumed run equals an
            uninterrupted one bit for bit. Under ``torchrun`` it returns this process's tasks.
        steps: Number of updates.
        validate: Returns a score for each run; higher is better.
        validate_every: Steps between validations, checkpoints and rows of the log.
        output: A folder for ``checkpoint.pt`` and ``metrics.csv``. A run found there is resumed,
            and the settings that the wrappers were not given become those that it began with.
        settings: What a resumed run must have in common with the saved one.
        label: Names the progress bar; without one there is no bar.

    Returns:
        The log: the step, the mean loss since the row before, and the mean validation score.
    """
    file = None if output is None else Path(output, "checkpoint.pt")
    with checkpoint.claimed(file.parent) if file and not rank_and_size()[0] else nullcontext():
        return _train(
            adapter, optimizer, draw, steps, validate, validate_every, file, settings, label
        )


def _train(
    adapter: AdversarialAdapter,
    optimizer: SharpnessMetaOptimizer,
    draw: Callable[[int], Tasks],
    steps: int,
    validate: Callable[[], Sequence[float]] | None,
    validate_every: int,
    file: Path | None,
    settings: dict[str, str] | None,
    label: str | None,
) -> list[dict[str, Any]]:
    learner, leader = adapter.learner, rank_and_size()[0] == 0
    runs = list(learner) if isinstance(learner, Runs) else [learner]
    best: list[tuple[float, Any]] = [(-math.inf, None)] * len(runs)
    history: list[dict[str, Any]] = []
    if file is not None and file.exists():
        saved = checkpoint.load(file, settings or {})
        best, history = saved["best"], saved["history"]
        if history[-1]["step"] > steps:
            raise ValueError(f"{file} is at step {history[-1]['step']}, past steps={steps}.")
        learner.load_state_dict(saved["learner"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["random"])
        checkpoint.restore_defaults(saved["defaults"]["adaptation"], adapter)
        checkpoint.restore_defaults(saved["defaults"]["sharpness"], optimizer)

    def review(step: int, loss: float | None) -> None:
        scores = [] if validate is None else [float(score) for score in validate()]
        for index, score in enumerate(scores):
            if score > best[index][0]:
                best[index] = score, copy.deepcopy(runs[index].state_dict())
        mean = sum(scores) / len(scores) if scores else None
        history.append(dict(zip(_COLUMNS, (step, loss, mean), strict=True)))
        if file is not None and leader:
            state = {"learner": learner.state_dict(), "optimizer": optimizer.state_dict()}
            state.update(best=best, history=history, random=torch.get_rng_state())
            state.update(defaults=checkpoint.defaults(adapter, optimizer))
            checkpoint.save(file, settings or {}, state)
            _write_log(file.with_name("metrics.csv"), history)

    if not history:
        review(0, None)
    done, losses = history[-1]["step"], []
    hidden = label is None or not leader or done == steps
    for step in tqdm(range(done + 1, steps + 1), label, steps, initial=done, disable=hidden):
        losses.append(optimizer.step(partial(adapter.backward, draw(step))))
        if step % validate_every == 0 or step == steps:
            loss = torch.stack(losses).mean().item()
            if not math.isfinite(loss):
                raise FloatingPointError(f"Training diverged by step {step}; lower the rates.")
            review(step, loss)
            losses.clear()
    for run, (_, state) in zip(runs, best, strict=True):
        if state is not None:
            run.load_state_dict(state)
    return history


def load_best(folder: Path | str, learner: M, split: int = 0) -> M:
    """Give a learner the weights of a stored run's best validated step, or else of its last.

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
