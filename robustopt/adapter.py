"""Adversarial, Wasserstein-robust adaptation around any meta-learner."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import pydantic
import torch
from torch import Tensor, nn

from robustopt._torch.borrowing import LENDER
from robustopt._torch.trees import tensors
from robustopt.adversaries import Adversary, GradientStep
from robustopt.algorithms.descent import Order
from robustopt.algorithms.reptile import provisionally
from robustopt.algorithms.runs import Runs
from robustopt.engine.compiling import Compiled
from robustopt.engine.divergence import diagnose
from robustopt.engine.jobs import Job, Kind, Path, Plan
from robustopt.engine.outputs import assembled
from robustopt.engine.plan import Planner
from robustopt.engine.run import Result, Runner
from robustopt.engine.task_learner import TaskLearner, inner_gradients, usable
from robustopt.engine.wrapped import Wrapped, current_order
from robustopt.extension.settings import Defaulted, Settings
from robustopt.objectives import Loss, ModelLoss
from robustopt.rule import Rule
from robustopt.site import Site, input_embedding
from robustopt.tasks import AnyTasks, Inputs, Ragged, Tasks, as_batch, joined

Reduction = Literal["mean", "none"]

_GRADIENT_STEP = GradientStep(radius=0.04)
_MACHINERY = "_runner", "_planner", "_compiled"


class AdversarialAdapter(Defaulted, nn.Module):
    """Adapt a meta-learner to each task's samples and to their worst neighbours (Eq. 6).

    One step is an update on the clean support set, an attack on the updated model, and an update
    on the attacked samples. The outer loss mixes clean and attacked queries. Every shift is a
    constant to the meta-gradient.

    It is a module that holds the learner, and the loss if that is a module. Each keyword is an
    attribute that may be set later, and so are the learner's own, such as ``lr``.

    Args:
        learner: Anything with ``clone()`` and ``adapt(loss)``, or `Runs` of such learners.
        loss: An ordinary mean-reduced loss, such as ``F.cross_entropy``, or a `ModelLoss`.
        steps: Inner steps for each task.
        test_steps: Inner steps in `predict` and wherever gradients are off; by default, ``steps``.
        step_weights: Make the outer loss the weighted sum of those after each step, as in MAML++.
        adversary: Shifts the samples; by default, ``GradientStep(radius=0.04)``. ``None`` gives
            the wrapped learner exactly.
        adversarial_weight: Weight of the attacked support samples' loss, mu2.
        prior_weight: Weight of the squared distance from the prior, mu1.
        inner_radius: Above zero, take each inner gradient this far uphill (Sharp-MAML).
        query_adversary: Shifts the queries. ``"same"`` is ``adversary``; ``None`` leaves them.
        query_weight: Share of the outer loss that comes from attacked queries.
        attack_input: The position or key of the attacked input, where the model takes several.
        attack_layer: Attack the output of this layer instead. For token ids, that of a Hugging
            Face model's input embedding is the default.
        path: Force a learner. By default a batch takes the fastest exact one; see `explain`.
        memory: Megabytes, roughly, that a batch may take at once; a larger one runs in chunks,
            and a long inner loop in checkpointed segments.
            By default a CPU takes the chunks that are fastest, and other devices 4,000.
        compile: Compile `backward` for each new shape of batch. That takes about a minute and
            a C++ compiler, and pays in long runs of small models.

    Examples:
        >>> maml = ro.MAML(torch.nn.Linear(8, 2), lr=0.1)
        >>> robust = ro.AdversarialAdapter(maml, F.cross_entropy, steps=2)
        >>> x, y = torch.randn(6, 8), torch.arange(6) % 2
        >>> tasks = [(x[:2], y[:2], x[2:], y[2:]), (x[2:4], y[2:4], x[:4], y[:4])]
        >>> loss = robust.backward(tasks)  # Adds the meta-gradient to each ``.grad``.
        >>> robust.predict(tasks)[0].shape
        torch.Size([4, 2])
    """

    def __init__(
        self,
        learner: Any,
        loss: Loss,
        *,
        steps: int = 1,
        test_steps: int | None = None,
        step_weights: Sequence[float] | None = None,
        adversary: Adversary | None = _GRADIENT_STEP,
        adversarial_weight: float = 1.0,
        prior_weight: float = 0.0,
        inner_radius: float = 0.0,
        query_adversary: Adversary | Literal["same"] | None = "same",
        query_weight: float = 0.5,
        attack_input: int | str | None = None,
        attack_layer: str | None = None,
        path: Kind | None = None,
        memory: pydantic.PositiveFloat | None = None,
        compile: bool = False,
    ) -> None:
        given = locals()
        super().__init__()
        self.learner: Any = learner
        self.loss: Any = loss
        self._configure({name: given[name] for name in _SETTINGS})

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that would build an adapter like this one."""
        return {name: vars(self)[name] for name in _SETTINGS}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            self._configure(self.settings | {name: value}, self._runner.runs)
            self.given = self.given | {name}
        elif "_runner" in vars(self) and self._is_the_learners(name):
            setattr(self.learner, name, value)
        else:
            super().__setattr__(name, value)
            if name in ("learner", "loss") and "_runner" in vars(self):
                self._configure(self.settings)

    def __getattr__(self, name: str) -> Any:
        if "_runner" in vars(self) and self._is_the_learners(name):
            return getattr(self.learner, name)
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        # The engine is tied to this learner, so a copy builds its own.
        return {k: v for k, v in super().__getstate__().items() if k not in _MACHINERY}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._configure(self.settings)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the prior, without adaptation."""
        return self.learner(*args, **kwargs)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        if not isinstance(self.learner, nn.Module):
            yield from self.learner.parameters()
        yield from super().parameters(recurse)

    def clone(
        self, first_order: bool | None = None, allow_unused: Any = None, allow_nograd: Any = None
    ) -> TaskLearner:
        """Return a copy to adapt to one task, in a loop of your own.

        As in learn2learn, ``first_order`` overrules the learner's own flag either way. Its other
        two keywords are accepted, and always hold.
        """
        runner = self._runner
        if len(runner.runs) > 1:
            raise TypeError("Runs has no single learner to clone; wrap one of them instead.")
        return TaskLearner(runner.runs[0], runner.rule, self.loss, current_order(), first_order)

    def backward(
        self,
        tasks: AnyTasks,
        *,
        weight: float | Tensor | Sequence[float] = 1.0,
        reduction: Reduction = "mean",
        return_outputs: bool = False,
    ) -> Any:
        """Add the mean meta-gradient of the tasks to ``.grad``, and return the mean meta-loss.

        Args:
            tasks: A `Tasks` batch, or a list of ``(support_x, support_y, query_x, query_y)``.
            weight: Multiplies the gradient: a chunk's share of a larger batch, a loss scale, or a
                number for each task. The returned loss is not weighted.
            reduction: With ``"none"``, return each task's loss.
            return_outputs: Return the loss and, from the same adaptation, the outputs on the
                clean queries, as `predict` lays them out.

        Raises:
            FloatingPointError: If the loss is not finite. This is checked on the CPU only, since
                elsewhere the check would stall the device.
        """
        if not torch.is_grad_enabled():
            raise RuntimeError("backward() needs gradients; use predict() under torch.no_grad().")
        tasks, runner = as_batch(tasks), self._runner
        if return_outputs and isinstance(self.loss, ModelLoss):
            return self.backward(tasks, weight=weight, reduction=reduction), self.predict(tasks)
        shares = _shares(weight, tasks, len(runner.runs))
        each = _is_unreduced(reduction) or _is_vector(shares)
        job = Job(current_order(), both=return_outputs, each=each)
        plans, results = self._planner.plans(tasks, job), []
        run = runner.results if self._compiled is None else self._compiled
        order, together, done, pending = _order(plans), _shares_a_graph(tasks), 0, []
        with provisionally(run.learner for run in runner.runs) as keep:
            for losses, outputs in (result for plan in plans for result in run(plan, job)):
                self._checked(losses.detach(), tasks)
                places, done = slice(done, done + len(losses)), done + len(losses)
                own = (
                    shares
                    if not _is_vector(shares)
                    else shares[places if order is None else order[places]]
                )
                pending.append((losses * own).sum())
                if not together:
                    pending.pop().backward(retain_graph=_has_computed_rates(plans))
                results.append(Result(losses.detach(), outputs))
        if together:
            torch.autograd.backward(pending)
        if LENDER.get() is None:
            keep(None)
        return _returned(tasks, plans, results, reduction, return_outputs)

    def meta_loss(
        self,
        tasks: AnyTasks,
        *,
        loss: Loss | None = None,
        reduction: Reduction = "mean",
        return_outputs: bool = False,
    ) -> Any:
        """Return the mean meta-loss, which is differentiable unless gradients are off.

        Args:
            tasks: The tasks.
            loss: Measure this on the clean queries, in place of the meta-objective.
            reduction: As for `backward`.
            return_outputs: As for `backward`.
        """
        tasks = as_batch(tasks)
        if return_outputs and isinstance(loss or self.loss, ModelLoss):
            return self.meta_loss(tasks, loss=loss, reduction=reduction), self.predict(tasks)
        job = Job(current_order(), loss=loss, both=return_outputs, each=_is_unreduced(reduction))
        with provisionally(run.learner for run in self._runner.runs) as keep:
            plans, results = self._results(tasks, job)
        returned = _returned(tasks, plans, results, reduction, return_outputs)
        found = self._checked(returned[0] if return_outputs else returned, tasks)
        if found.requires_grad and job.is_training and LENDER.get() is None:
            found.register_hook(keep)
        return returned

    def predict(
        self, tasks: AnyTasks, *, attack: Adversary | None = None, attack_loss: Loss | None = None
    ) -> Any:
        """Adapt to each task and return its query outputs, every tensor ``[tasks, queries, ...]``.

        It builds no graph and leaves the prior and its buffers alone. Padding comes out as zeros,
        and an object in a mapping of outputs, such as a language model's cache, as None.

        Args:
            tasks: The tasks. Their query targets are read only by an attack, and may be None.
            attack: Shifts the queries against the adapted model first.
            attack_loss: What the attack raises; by default, the adapter's loss.
        """
        tasks = as_batch(tasks)
        plans, results = self._results(tasks, Job(Order.NONE, True, attack, attack_loss))
        outputs = assembled(tasks, plans, [result.outputs for result in results])
        return self._checked(outputs, tasks, on_any_device=True)

    def explain(self, tasks: AnyTasks) -> Path:
        """Return the learner that `backward` takes for most of these tasks, and the reason."""
        self._planner.verdicts.clear()
        tasks = as_batch(tasks)
        job = Job(Order.NONE, outputs=True) if tasks.query_y is None else Job(Order.SECOND)
        with inner_gradients():
            plans = self._planner.plans(_usable(tasks), job)
        return max(plans, key=lambda plan: len(plan.tasks)).path

    def attack_site(self, x: Inputs) -> Site:
        """Return where an adversary acts on inputs like these."""
        return self._runner.rule.site.at(x.values[0] if isinstance(x, Ragged) else x)

    def _results(self, tasks: Tasks, job: Job) -> tuple[list[Plan], list[Result]]:
        with inner_gradients():
            plans = self._planner.plans(_usable(tasks), job)
            return plans, [result for plan in plans for result in self._runner.results(plan, job)]

    def _configure(self, settings: dict[str, Any], runs: list[Wrapped] | None = None) -> None:
        """Check the settings, and only then take them on."""
        given = dict(settings)
        if given["query_adversary"] == "same":
            given["query_adversary"] = given["adversary"]
        for name in "adversary", "query_adversary":
            if given[name] is not None and (
                isinstance(given[name], type) or not callable(given[name])
            ):
                raise TypeError(
                    f"{name} must be an object like Wasserstein(), not {given[name]!r}."
                )
        how = _Execution(**{name: given.pop(name) for name in _Execution.model_fields})
        learners = self.learner if isinstance(self.learner, Runs) else [self.learner]
        runs = runs or list(map(Wrapped, learners))
        embedding = input_embedding(runs[0].module)
        site = Site(given.pop("attack_input"), given.pop("attack_layer"), embedding)
        runner = Runner(runs, self.loss, Rule(site=site, **given), how.memory)
        planner = Planner(runner, how.path, how.compile)
        compiled = Compiled(runner) if how.compile else None
        vars(self).update(settings, _runner=runner, _planner=planner, _compiled=compiled)

    def _is_the_learners(self, name: str) -> bool:
        own = name.startswith("_") or name in ("learner", "loss") or name in vars(self)
        return not (own or hasattr(type(self), name)) and hasattr(self.learner, name)

    def _checked(self, result: Any, tasks: AnyTasks, on_any_device: bool = False) -> Any:
        read = (t for t in tensors(result) if t.is_cpu or (on_any_device and not t.is_meta))
        if not all(tensor.isfinite().all() for tensor in read):
            modules = [run.module for run in self._runner.runs if run.module is not None]
            raise diagnose(tasks, (weight for m in modules for weight in m.parameters()))
        return result


_SETTINGS = list(inspect.signature(AdversarialAdapter.__init__).parameters)[3:]


class _Execution(Settings):
    path: Kind | None
    memory: pydantic.PositiveFloat | None
    compile: bool


def _is_unreduced(reduction: Reduction) -> bool:
    if reduction not in ("mean", "none"):
        raise ValueError(f"reduction must be 'mean' or 'none', not {reduction!r}.")
    return reduction == "none"


def _shares(weight: Any, tasks: Tasks, runs: int) -> Any:
    """Return what multiplies each task's loss: one number, or a vector of them."""
    if not isinstance(weight, int | float):
        weight = torch.as_tensor(weight, dtype=None if torch.is_tensor(weight) else torch.float64)
        if weight.numel() != 1 and weight.shape != (len(tasks),):
            raise ValueError(f"weight must be one number, or one for each of {len(tasks)} tasks.")
        weight = weight.to(tasks.device).squeeze()
        weight = weight if weight.is_floating_point() else weight.double()
    return weight * runs / len(tasks)


def _is_vector(shares: Any) -> bool:
    return isinstance(shares, Tensor) and shares.ndim > 0


def _order(plans: list[Plan]) -> Tensor | None:
    """Return the places of the tasks in the order that they run in, unless that is theirs."""
    return None if plans[0].places is None else torch.cat(tensors([p.places for p in plans]))


def _returned(
    tasks: Tasks, plans: list[Plan], results: list[Result], reduction: Reduction, outputs: bool
) -> Any:
    losses, order = joined([result.losses for result in results]), _order(plans)
    if reduction == "mean":
        losses = losses.sum() / len(tasks)
    elif order is not None:
        losses = losses[order.argsort()]
    return (losses, assembled(tasks, plans, [r.outputs for r in results])) if outputs else losses


def _shares_a_graph(tasks: Tasks) -> bool:
    """Tell whether the chunks have a graph in common, which one backward pass would free."""
    return any(tensor.requires_grad for tensor in tasks.tensors())


def _has_computed_rates(plans: list[Plan]) -> bool:
    steps = [step for plan in plans for run in plan.runs for step in run.rates]
    steps += [
        step for plan in plans if plan.descent and not plan.runs for step in plan.descent.schedule
    ]
    rates = (rate for step in steps for rate in step.values())
    return any(isinstance(rate, Tensor) and not rate.is_leaf for rate in rates)


def _usable(tasks: Tasks) -> Tasks:
    if not any(tensor.is_inference() for tensor in tasks.tensors()):
        return tasks
    fields: dict[str, Any] = usable(vars(tasks))
    return Tasks(**fields)
