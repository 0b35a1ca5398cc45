"""An experiment as a YAML file, in which names stand for the plugins' objects."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import yaml
from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from robustopt._torch.borrowing import seeded
from robustopt._torch.devices import available
from robustopt.adapter import AdversarialAdapter
from robustopt.experiments import checkpoint
from robustopt.experiments.comparison import compare, folder_of
from robustopt.experiments.loading import load_yaml
from robustopt.experiments.measures import Measure
from robustopt.experiments.methods import Method
from robustopt.experiments.report import Report
from robustopt.experiments.robustness import AttackedAccuracy
from robustopt.experiments.training import Training, load_best
from robustopt.extension.discovery import hint, registry
from robustopt.extension.settings import Settings, check_keys, explain
from robustopt.sharpness import SharpnessMetaOptimizer


def _named(part: Any) -> dict[str, Any]:
    part = {"name": part} if isinstance(part, str) else part
    if not isinstance(part, dict) or not isinstance(part.get("name"), str):
        raise ValueError("give a name, or a mapping with a `name` and its settings")
    return part


Part = Annotated[dict[str, Any], BeforeValidator(_named)]
Section = Annotated[dict[str, Any], BeforeValidator(lambda section: section or {})]


class Config(Settings):
    """The keys of a YAML file. A part is a name, or a mapping with a ``name`` and its settings.

    Attributes:
        dataset: The data.
        backbone: The model.
        sampler: The splits and their tasks.
        learner: The meta-learner.
        adaptation: Keywords of `AdversarialAdapter`, with each adversary given as a part.
        sharpness: Keywords of `SharpnessMetaOptimizer`.
        training: The schedule.
        methods: Which of the rows ``untrained``, ``plain``, ``adversarial``, ``sharpness`` and
            ``robust`` to run; by default, all. ``plain`` prints as ``meta-<backbone>``.
        attacks: Also report accuracy under ℓ2 attacks of these shares of each query's norm.
        episodes: Test tasks for each split.
        seed: Decides everything random.
        device: Where to compute.
        output: A folder for checkpoints and logs. Runs found there are resumed.
    """

    dataset: Part
    backbone: Part
    sampler: Part
    learner: Part = {"name": "maml", "lr": 0.5}  # noqa: RUF012
    adaptation: Section = {}  # noqa: RUF012
    sharpness: Section = {}  # noqa: RUF012
    training: Training = Training()
    methods: Annotated[list[str], pydantic.Field(min_length=1)] | None = None
    attacks: list[PositiveFloat] = []  # noqa: RUF012
    episodes: PositiveInt = 200
    seed: NonNegativeInt = 0
    device: str = "cpu"
    output: Path | None = None

    @pydantic.field_validator("device")
    @classmethod
    def _exists(cls, device: str) -> str:
        available(device)
        return device

    @classmethod
    def load(cls, path: Path | str) -> "Config":
        """Read and check a YAML file. Reading runs no code."""
        try:
            with Path(path).open("rb") as file:
                values = load_yaml(file)
            if not isinstance(values, dict):
                raise ValueError(f"{path} must hold keys, such as dataset, backbone and sampler.")
            return cls.model_validate(values)
        except yaml.YAMLError as error:
            raise ValueError(f"{path} is not valid YAML: {error}") from None
        except pydantic.ValidationError as error:
            raise ValueError(f"{path}: {explain(error)}") from None

    def rows(self) -> dict[str, Method]:
        """Return the chosen methods by their printed names."""
        adaptation = dict(self.adaptation)
        for key in ("adversary", "query_adversary"):
            if adaptation.get(key) not in (None, "same"):
                adaptation[key] = build("adversaries", adaptation[key])
        own = {"optimizer", "per_group", "distributed"}
        method = Method(
            learner=_factory("learners", self.learner, positional=1),
            adaptation=_checked("adaptation", AdversarialAdapter, adaptation, {"learner", "loss"}),
            sharpness=_checked("sharpness", SharpnessMetaOptimizer, self.sharpness, own),
            training=self.training,
        )
        plain = f"meta-{self.backbone['name']}"
        rows = method.ablations(plain)
        chosen = [plain if name == "plain" else name for name in self.methods or rows]
        for name in chosen:
            if name not in rows:
                raise ValueError(f"methods: unknown row {name!r}. {hint(name, [*rows, 'plain'])}")
        return {name: rows[name] for name in chosen}

    def run(self, measures: dict[str, Measure] | None = None, progress: bool = True) -> Report:
        """Run the experiment. Every setting is checked before the data is read."""
        parts = build("backbones", self.backbone), build("samplers", self.sampler), self.rows()
        attacked = {f"l2 attack={r}": AttackedAccuracy(radius=r) for r in self.attacks}
        return compare(
            build("datasets", self.dataset),
            *parts,
            episodes=self.episodes,
            measures={**attacked, **(measures or {})},
            seed=self.seed,
            device=self.device,
            output=self.output,
            about={f"dataset.{key}": value for key, value in self.dataset.items()},
            progress=progress,
        )

    def trained(self, method: str = "robust", split: int = 0) -> AdversarialAdapter:
        """Return the best model that `run` has stored in ``output``, in its adapter."""
        if self.output is None:
            raise ValueError("The file has no `output`, so no run is stored.")
        rows, data = self.rows(), build("datasets", self.dataset)
        if method not in rows:
            raise ValueError(f"There is no row {method!r}. {hint(method, rows)}")
        backbone, folder = build("backbones", self.backbone), folder_of(self.output, method)
        first = build("samplers", self.sampler).splits(data, np.random.default_rng(0))[0]
        with seeded(self.seed):
            learner = rows[method].learner(backbone.build(backbone.prepare(data), first.outputs))
        load_best(folder, learner, 0 if first.shared else split).to(self.device)
        adapter = AdversarialAdapter(learner, first.loss, **rows[method].adaptation)
        saved = checkpoint.load(folder / "checkpoint.pt", {})
        checkpoint.restore_defaults(saved["defaults"]["adaptation"], adapter)
        return adapter


def build(kind: str, part: str | dict[str, Any]) -> Any:
    """Build a plugin's object from its name and settings.

    Args:
        kind: ``"datasets"``, ``"backbones"``, ``"samplers"`` or ``"adversaries"``.
        part: A name, or a mapping with a ``name`` and its settings.
    """
    try:
        return _factory(kind, _named(part))()
    except pydantic.ValidationError as error:
        raise ValueError(f"{_named(part)['name']}: {explain(error)}") from None


def _factory(kind: str, part: dict[str, Any], positional: int = 0) -> Callable[..., Any]:
    settings = dict(part)
    name = settings.pop("name")
    factory = registry().factory(kind, name)
    supplied = list(inspect.signature(factory).parameters)[:positional]
    return partial(factory, **_checked(name, factory, settings, supplied))


def _checked(
    place: str, factory: Callable[..., Any], given: dict[str, Any], supplied: Collection[str]
) -> dict[str, Any]:
    """Check settings against a signature, and convert them to its types."""
    parameters = inspect.signature(factory).parameters.values()
    named = {p.name: p for p in parameters if p.name not in supplied and p.kind != p.VAR_KEYWORD}
    try:
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            check_keys(given, named)
        for key, parameter in named.items():
            needed = (
                parameter.default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL
            )
            if needed and key not in given:
                raise ValueError(f"the setting {key!r} is missing.")
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    return {
        key: _converted(f"{place}.{key}", named.get(key), value) for key, value in given.items()
    }


def _converted(place: str, parameter: inspect.Parameter | None, value: Any) -> Any:
    wanted = None if parameter is None else parameter.annotation
    if not isinstance(value, str | int | float | list) or wanted in (None, inspect.Parameter.empty):
        return value
    try:
        settings: Any = {"arbitrary_types_allowed": True}
        return pydantic.TypeAdapter(wanted, config=settings).validate_python(value)
    except pydantic.ValidationError as error:
        raise ValueError(f"{place}: {error.errors()[0]['msg']}, not {value!r}") from None
    except (pydantic.PydanticUserError, NameError):
        return value
