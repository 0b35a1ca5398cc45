"""What a module holds besides its computation: hooks, and state in Python."""

import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from robustopt._torch.cloning import Slots, clone_module
from robustopt._torch.modules import STANDARD, children, has_hooks, set_only_hook, stores
from robustopt.batching.guards import PLAIN, Refusal

_SIMPLE = {bool, int, float, str, type(None)}
_OPAQUE = object()


class Survey:
    """One look at a module, as it is now.

    Attributes:
        layers: Its layers by name.
        tensors: Its parameters and buffers by name.
        settings: Its layers' Python attributes, so that a change of one can be noticed.
        state: Those, with the arrangement of its layers and tensors.
        is_stock: Whether it is made of torch's own layers, which depend on nothing else.

    Raises:
        Refusal: If a pass would set off something that a trace of its operations would not.
    """

    def __init__(self, module: nn.Module | None) -> None:
        self.module = module
        self.layers = [] if module is None else list(module.named_modules())
        self.tensors: dict[str, Tensor] = {}
        self.is_stock = True
        names: dict[int, str] = {}
        places: list[Hashable] = []
        for prefix, layer in self.layers:
            if what := _hidden_in(layer):
                raise Refusal(f"has a {type(layer).__name__} {prefix!r} that {what}")
            self.is_stock &= type(layer).__module__.startswith("torch.nn.modules.")
            self.is_stock &= is_torchs(type(layer).forward)
            places += prefix, type(layer).forward, *children(layer)
            for store in stores(layer):
                for key, tensor in store.items():
                    if tensor is not None:
                        name = names.setdefault(id(tensor), f"{prefix}.{key}" if prefix else key)
                        self.tensors[name] = tensor
                        places += name, tensor.shape, tensor.dtype, tensor.device
        self.settings = self.summary()
        self.is_stock &= _OPAQUE not in self.settings
        self.state: Hashable = self.settings, tuple(places)

    def holding(self, others: Mapping[str, Tensor]) -> "Survey":
        """Return a survey of a copy in which some parameters are replaced."""
        assert self.module is not None
        twin = clone_module(self.module)
        slots = Slots(twin, others)
        slots.fill([others[name].detach().requires_grad_() for name in slots.names])
        survey = Survey(twin)
        # The copy's layers are new at every call, and say nothing that the original's do not.
        survey.state = self.state, tuple((w.shape, w.dtype) for w in others.values())
        return survey

    def summary(self) -> tuple[Hashable, ...]:
        return tuple(
            value if type(value) in _SIMPLE else _summary(value)
            for _, layer in self.layers
            for key, value in vars(layer).items()
            if key not in STANDARD
        )


def is_torchs(function: Any) -> bool:
    """Tell whether this is a function of ``torch.nn`` itself, and no wrapper that has its name."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.nn.")


def _hidden_in(layer: nn.Module) -> str | None:
    if has_hooks(layer):
        return "has a hook"
    if type(layer).__module__.startswith("torch.jit"):
        return "is scripted"
    if type(layer) is nn.TransformerEncoder and layer.use_nested_tensor and not layer.training:
        frozen = not any(weight.requires_grad for weight in layer.layers[0].parameters())
        return "may zero its padding; set enable_nested_tensor=False" if frozen else None
    return None


def _summary(value: Any) -> Hashable:
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, list | tuple | dict | set):
        items = value.values() if isinstance(value, dict) else value
        return len(value), *(v for v in (items if len(value) < 99 else ()) if isinstance(v, PLAIN))
    return _OPAQUE


class Double:
    """A copy of a module for a trial pass, with stand-ins for the parameters.

    Args:
        survey: The original.
        mark: The name of a layer whose outputs to keep.

    Attributes:
        module: The copy.
        names: The name of each of its parameters and buffers, by ``id``.
        marked: What the marked layer has returned.
    """

    def __init__(self, survey: Survey, mark: str | None) -> None:
        twins: dict[int, Any] = {}
        self.module = None if survey.module is None else clone_module(survey.module, twins)
        self.marked: list[Any] = []
        self._survey = survey
        own = {id(t): t.detach() if t.requires_grad else t for t in survey.tensors.values()}
        self.names = {id(own[id(tensor)]): name for name, tensor in survey.tensors.items()}
        self._originals = {id(own[id(tensor)]): tensor for tensor in survey.tensors.values()}
        layers = [(name, twins[id(layer)]) for name, layer in survey.layers]
        for _, layer in layers:
            for store in stores(layer):
                for key, tensor in store.items():
                    store[key] = own.get(id(tensor))
        if self.module is not None and mark is not None:
            set_only_hook(self.module.get_submodule(mark), self._mark)
        self._before = [(name, layer, dict(vars(layer)), _held(layer)) for name, layer in layers]

    def originals(self, given: Iterable[Tensor]) -> list[Tensor]:
        """Put the module's parameters back in the place of their stand-ins."""
        return [self._originals.get(id(tensor), tensor) for tensor in given]

    def written(self) -> list[tuple[str, str]]:
        """Name the attributes that were set. Those may only be notes, such as attention maps."""
        found = []
        for name, layer, before, held in self._before:
            if _held(layer) != held:
                raise Refusal("replaces a parameter or a buffer")
            now = vars(layer)
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            for key, value in now.items():
                if value is not before.get(key, self):
                    found.append((name, key))
                    if isinstance(value, PLAIN) and _summary(before.get(key)) != value:
                        raise Refusal(f"changes its attribute {key!r}")
        if self._survey.settings != self._survey.summary():
            raise Refusal("changes a list or a dict that it holds")
        return found

    def _mark(self, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
        self.marked.append(output.clone() if isinstance(output, Tensor) else output)
        return self.marked[-1]


def _held(layer: nn.Module) -> list[int]:
    return [id(tensor) for store in stores(layer) for tensor in store.values()]
