"""Writes down, while code runs on real tensors, the operations that it comes to."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from robustopt._torch import dispatch
from robustopt._torch.dispatch import aten, schema, storage
from robustopt._torch.kernels import DECOMPOSITIONS
from robustopt._torch.trees import tensors, tree_map_only
from robustopt.batching.guards import Call, Refusal, Returned, Watch, name_of
from robustopt.batching.nodes import Ref, Step
from robustopt.batching.ops import derivatives
from robustopt.batching.rules import REWRITES, RULES

_AUTOGRAD = {
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "backward", "retain_grad"),
    *("register_hook", "data", "__set__", "numpy", "tolist", "__array__", "apply_", "map_"),
}
"""These act behind the operations' back, so they must be stopped before they run."""


class Tracer(Watch):
    """Runs each call, and keeps it both as a `Call` and as steps.

    Attributes:
        values: A stand-in for each value, with its shape and type but no memory.
        sources: The value of each given tensor.
        literals: The values that were made from Python numbers.
        counters: Given integers to which the code added, each with the amount. They are left alone.
    """

    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__(object(), names)
        self.calls: list[Call] = []
        self.steps: list[Step] = []
        self.values: list[Tensor] = []
        self.sources: list[int] = []
        self.literals: dict[int, Tensor] = {}
        self.counters: list[tuple[int, int]] = []
        self._latest: dict[int, int] = {}
        self._memory: dict[int, list[int]] = {}
        self._outdated: set[int] = set()

    def answer(self, signature: Any, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name, before, given = name_of(func), len(self.steps), tensors(args, kwargs)
        if func is torch.autograd.grad or _marks_variable(name, func, args, kwargs):
            result = self._gradient(*args, **kwargs) if name == "grad" else self._variable(args[0])
            result = None if name == "__set__" else result
            self.calls.append(Call(signature, tree_map_only(Tensor, self._stand_in, result)))
            return result
        if name in _AUTOGRAD or any(map(dispatch.is_transformed, given)):
            raise Refusal(f"uses {name}, which a trace cannot follow")
        with _Operations(self, given), dispatch.below_autograd():
            result = DECOMPOSITIONS.get(func, func)(*args, **kwargs)
        made = [self.number(t) is not None or id(t) in self._places for t in tensors(result)]
        told = any(step.outcome is not None for step in self.steps[before:])
        # A tensor that is made from a list of tensors takes their values unseen.
        lists = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, list | tuple)]
        copied = name in ("tensor", "as_tensor", "asarray", "new_tensor") and tensors(lists)
        if copied or not all(made) or not (made or told or name == "__setitem__"):
            raise Refusal(f"uses {name}, which a trace cannot follow")
        self.calls.append(Call(signature, tree_map_only(Tensor, self._stand_in, result)))
        return result

    def admit(self, tensor: Tensor) -> None:
        self.sources.append(self._new(tensor))

    def value(self, tensor: Tensor) -> Ref:
        """Return the value that a tensor holds now."""
        number = self._first_value(tensor)
        if (latest := self._latest.get(number, number)) in self._outdated:
            raise Refusal("writes in place to memory that another tensor shares")
        return Ref(latest)

    def note(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tracked: bool) -> Any:
        """Run an operation, and add its step."""
        if op is aten.lift_fresh.default:
            self.literals[self._made(args[0], [])] = args[0].clone()
            return args[0]
        if op is aten.detach_.default and self.number(args[0]) in self.literals:
            return args[0]
        declared = [a for a in schema(op).arguments if not a.kwarg_only]
        args = (*args, *(argument.default_value for argument in declared[len(args) :]))
        if op.namespace != "aten" or op is aten.native_batch_norm.default:
            raise Refusal(f"uses {op.name()}, which may have side effects")
        refs = tree_map_only(Tensor, self.value, (args, kwargs))
        if schema(op).is_mutable:
            return self._write(op, args, kwargs, tracked)
        if self.counters and dict(self.counters).keys() & set(map(self.value, tensors(args))):
            raise Refusal("reads a buffer that it also writes")
        if op is aten.batch_norm.default and args[5]:
            args = (*args[:3], None, None, *args[5:])
        result = dispatch.without_chance(op, *args, **kwargs)
        inputs, made = tensors(args, kwargs), tensors(result)
        if inputs and result is inputs[0]:
            return result
        outcome = ([t.shape for t in made] or result) if _reads_values(op, args) else None
        outputs = tuple(self._made(tensor, inputs) for tensor in made)
        self.steps.append(Step(op, refs[0], refs[1], outputs, tracked, outcome))
        return result

    def _variable(self, x: Tensor) -> Tensor:
        old, new = self.value(x), self._new(x)
        self._latest[self._first_value(x)], self._memory[new] = new, self._memory[old]
        self._memory[old].append(new)
        self.steps.append(Step(derivatives.variable, (old,), {}, (new,), True))
        return x

    def _gradient(self, outputs: Any, inputs: Any, grad_outputs: Any, **how: Any) -> Any:
        """Note a call of autograd. The trace has no graph, so the values are zeros."""
        if how["allow_unused"] or how["is_grads_batched"]:
            raise Refusal("calls autograd with allow_unused or is_grads_batched")
        with _Operations(self, outputs), dispatch.below_autograd():
            cotangents = tensors(grad_outputs) or [torch.ones_like(output) for output in outputs]
        args = (
            *tree_map_only(Tensor, self.value, (outputs, inputs, cotangents)),
            how["create_graph"],
        )
        made = tuple(torch.zeros_like(x) for x in inputs)
        values = tuple(self._made(tensor, []) for tensor in made)
        self.steps.append(Step(derivatives.gradient, args, {}, values, True))
        return made

    def _first_value(self, tensor: Tensor) -> int:
        if (number := self.number(tensor)) is not None:
            return number
        if id(tensor) not in self._places:
            raise Refusal("makes a tensor outside torch's operations")
        return self.sources[self._places[id(tensor)].place]

    def _write(self, op: Any, args: Any, kwargs: Any, tracked: bool) -> Tensor:
        """Note an operation in place as its pure twin, and let the tensor mean the new value."""
        target, old = args[0], self.value(args[0])
        sharing = self._memory[old]
        if sharing[0] in self.sources:
            counts = op is aten.add_.Tensor and type(args[1]) is int and not kwargs
            if counts and old in self.sources and target.dtype == torch.long and not target.ndim:
                self.counters.append((old, args[1]))
                return target
            raise Refusal(f"writes to an input, a parameter or a buffer with {op.name()}")
        # Torch lets gradients pass through logic in place, as if it had not happened.
        is_logic = "logical" in op.name() and target.is_floating_point()
        if (pure := dispatch.out_of_place(op)) is None or is_logic:
            raise Refusal(f"uses {op.name()}")
        if not tracked and any(step.tracked and old in step.outputs for step in self.steps):
            raise Refusal("changes a tensor in place with gradients off")
        result = self.note(pure, args, kwargs, tracked)
        if result.shape != target.shape:
            raise Refusal(f"resizes a tensor with {op.name()}")
        if result.dtype != target.dtype:
            result = self.note(aten._to_copy.default, (result,), {"dtype": target.dtype}, tracked)
        self._outdated.update(sharing)
        new = self._latest[self._first_value(target)] = self.value(result)
        self._memory[new] = sharing
        sharing.append(new)
        return target.copy_(result)

    def _new(self, tensor: Tensor) -> int:
        number = len(self.values)
        one = torch.empty((), dtype=tensor.dtype, device=tensor.device)
        self.values.append(self.tag(one.expand(tensor.shape), number))
        self._memory[number] = [number]
        return number

    def _made(self, tensor: Tensor, inputs: list[Tensor]) -> int:
        if tensor.layout is not torch.strided:
            raise Refusal("makes a sparse tensor")
        number = self._new(tensor)
        for other in inputs:
            if other.layout is torch.strided and storage(tensor) == storage(other):
                self._memory[number] = self._memory[self.value(other)]
                self._memory[number].append(number)
                break
        self.tag(tensor, number)
        return number

    def _stand_in(self, tensor: Tensor) -> Tensor | Returned:
        number = self.number(tensor)
        return Returned(self.place(tensor).place) if number is None else self.values[number]


class _Operations(dispatch.DispatchMode):
    """Takes one call apart, down to operators that are worth keeping whole."""

    def __init__(self, tracer: Tracer, given: list[Tensor]) -> None:
        super().__init__()
        self._tracer, self._tracked = tracer, torch.is_grad_enabled()
        self._device = given[0].device.type if given else "cpu"
        self._casts = dispatch.is_autocast(self._device)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autocast reaches inside an operator unless it has a rule for the whole.
        casts = self._casts and not dispatch.has_kernel(op, f"Autocast{self._device.upper()}")
        with self, torch.autocast(self._device, cache_enabled=False) if casts else nullcontext():
            if op in REWRITES and (result := REWRITES[op](*args, **kwargs)) is not NotImplemented:
                return result
            if op.overloadpacket not in RULES and (composite := dispatch.composite(op)):
                return composite(*args, **kwargs)
        return self._tracer.note(op, args, kwargs, self._tracked)


def _marks_variable(name: str, func: Any, args: Any, kwargs: Any) -> bool:
    is_setter = name == "__set__" and func.__self__.__name__ == "requires_grad"
    return (is_setter or name == "requires_grad_") and all([*args[1:], *kwargs.values()])


def _reads_values(op: Any, args: Sequence[Any]) -> bool:
    """Tell whether the operation gives Python a number, or a shape, that depends on values."""
    if op is aten.index.Tensor:
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    if op in (aten.one_hot.default, aten.where.default):
        return len(args) == 1 or args[1] < 0
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
