"""Turns each recorded step into nodes that compute it for all tasks at once."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robustopt._torch import operators
from robustopt._torch.operators import aten
from robustopt._torch.recorder import Ref, Step
from robustopt._torch.recording import Recording
from robustopt._torch.trees import tensors, tree_map_only
from robustopt._torch.watching import Refusal
from robustopt.learners.layers import LAYERS
from robustopt.learners.nodes import Node, Pull, Wiring

_COPIES = {aten.clone, aten.alias}
_TRANSPOSES = {aten.t, aten.transpose, aten.permute}
_GATE = operators.kernel(aten.threshold_backward.default)
_VIEWS = _TRANSPOSES | {aten.expand, aten.slice, aten.select, aten.split, aten.unbind}


class Differs(Exception):
    """The code would take another branch, or find another shape, than the recorded one.

    Attributes:
        agreeing: The tasks that do follow the record, if any do.
        by_number: Whether they differ in a number, rather than in a yes or no.
    """

    def __init__(self, agreeing: Tensor | None = None, by_number: bool = False) -> None:
        self.agreeing, self.by_number = agreeing, by_number


class Lowering(Wiring):
    """The nodes of a recording.

    Args:
        recording: What one task does.
        spread: The given values that differ between tasks.
        adapted: Those among them that adapt.
        site: A value that must stay one of its own, since an adversary will move it.

    Attributes:
        same: For each recorded value, the one that the nodes use.
    """

    def __init__(
        self, recording: Recording, spread: Iterable[int], adapted: Iterable[int], site: int | None
    ) -> None:
        super().__init__(recording, spread, adapted)
        self.same = list(range(len(recording.values)))
        for step in recording.steps:
            args, kwargs = tree_map_only(Ref, lambda v: Ref(self.same[v]), (step.args, step.kwargs))
            step = step._replace(args=args, kwargs=kwargs)
            if not step.tracked:
                step = step._replace(args=tree_map_only(Ref, self._untracked, step.args))
            if site in step.outputs:
                x = self.spread_out(step.args[0])
                found = self.apply(lambda x: x, [x], self.shapes[x], rowwise=True, kind="view")
                self.nodes[-1].pulls = [lambda slope, *_: slope]
                self.same[site] = found
            elif (result := self._lower(step)) is not None:
                self.same[step.outputs[0]] = result

    def _untracked(self, x: int) -> Ref:
        return Ref(self.detached(x))

    def _lower(self, step: Step) -> int | None:
        """Add the step's nodes. Return its result, if that is not the recorded value."""
        op, args, packet = step.op, step.args, step.op.overloadpacket
        shared = self.spread.isdisjoint(step.inputs)
        if step.outcome is not None:
            return self._whole(self._guard(step, shared))
        if not step.outputs:
            raise Refusal(f"uses {op.name()}, which has no result")
        out = step.outputs[0]
        if operators.is_random(op):
            return self._random(step)
        if packet is aten.detach:
            return self.detached(args[0])
        if packet in operators.RESHAPES and self.dtypes[out] == self.dtypes[args[0]]:
            return self.reshaped(args[0], self.shapes[out])
        if packet in _TRANSPOSES and len(self.shapes[out]) == 2:
            return self._transposed(step)
        if shared and packet is not aten.batch_norm:
            return self._whole(Node(_bound(step), tuple(step.inputs), step.outputs))
        if packet in _COPIES or (
            packet is aten.expand and self.shapes[args[0]] == self.shapes[out]
        ):
            return args[0]
        if op in LAYERS and (result := LAYERS[op](self, out, *args)) is not None:
            same_type = self.dtypes[result] == self.dtypes[out]
            return result if same_type else self.converted(result, self.dtypes[out])
        if operators.is_elementwise(op) and len(step.outputs) == 1:
            return self._elementwise(step)
        if not operators.is_mapped(op, args):
            raise Refusal(f"uses {op.name()}, which is not known to batch exactly")
        run = partial(operators.each_task, _bound(step), [v in self.spread for v in step.inputs])
        many = len(step.outputs) == 1 and packet in (aten.split, aten.split_with_sizes, aten.unbind)
        node = Node((lambda *x: run(*x)[0]) if many else run, tuple(step.inputs), step.outputs)
        kind = "view" if packet in _VIEWS else ""
        return self._whole(replace(node, rowwise=self._keeps_rows(step), kind=kind, calls=1.5))

    def _whole(self, node: Node) -> int | None:
        """Add a node that makes the recorded values themselves."""
        self.add(node)
        return None

    def _transposed(self, step: Step) -> int:
        x, *how = step.args
        axes = [axis % 2 for axis in (how[0] if len(how) == 1 else how)]
        if axes in ([0, 0], [1, 1]) or (len(how) == 1 and axes == [0, 1]):
            return x
        if x not in self.transposed:
            new = self.apply(lambda x: x.mT, [x], self.shapes[x][::-1], kind="view")
            self.transposed[new] = x
            return new
        return self.transposed[x]

    def _elementwise(self, step: Step, kind: str = "") -> int:
        shape, dtype = self.shapes[step.outputs[0]], self.dtypes[step.outputs[0]]
        inputs = [
            self.reshaped(v, (1,) * (len(shape) - len(self.shapes[v])) + self.shapes[v])
            if v in self.spread
            else v
            for v in step.inputs
        ]
        alike = all(self.shapes[v] == shape for v in inputs if v in self.spread)
        pulls = _pulls(step) if alike else ()
        step = step._replace(kwargs={k: v for k, v in step.kwargs.items() if k != "memory_format"})
        result = self.apply(
            _bound(step), inputs, shape, dtype, pulls=pulls, rowwise=True, kind=kind
        )
        # A number for each task is no longer a scalar, and would take part in type promotion.
        mixed = len({self.dtypes[v] for v in inputs} - {torch.bool}) > 1
        return self.converted(result, dtype) if mixed else result

    def _random(self, step: Step) -> int:
        op, (first, *rest), out = step.op, step.args, step.outputs[0]
        if op.overloadpacket in operators.ELEMENTWISE:
            spread = step._replace(args=(Ref(self.spread_out(first)), *rest))
            return self._elementwise(spread, "random")
        if op not in (aten.rand.default, aten.randn.default):
            raise Refusal(f"draws random numbers with {op.name()}")

        def draw(tasks: int) -> Tensor:
            return op([tasks, *first], **step.kwargs)

        return self.apply(draw, [self.tasks], self.shapes[out], self.dtypes[out], kind="random")

    def _guard(self, step: Step, shared: bool) -> Node:
        run = _bound(step)

        def check(*inputs: Tensor) -> Any:
            if not shared:
                if not (agree := inputs[0] == step.outcome).all():
                    raise Differs(
                        agree.flatten() if agree.any() else None, inputs[0].dtype != torch.bool
                    )
                return ()
            made = tensors(result := run(*inputs))
            if ([tensor.shape for tensor in made] or result) != step.outcome:
                raise Differs
            return made[0] if len(made) == 1 else made

        if not (shared or operators.is_item(step.op)):
            raise Refusal(f"uses {step.op.name()}, whose result depends on each task's values")
        return Node(check, tuple(step.inputs), step.outputs, kind="guard")

    def _keeps_rows(self, step: Step) -> bool:
        packet = step.op.overloadpacket
        if packet not in operators.ALONG_A_DIM:
            return packet in operators.ON_EACH_IMAGE
        dims = dict(zip(operators.argument_names(step.op), step.args, strict=False)).get("dim")
        rank = len(self.shapes[step.inputs[0]]) + (packet is aten.stack)
        dims = [dims] if isinstance(dims, int) else dims or []
        return bool(dims and rank) and all(dim % rank for dim in dims)


def _bound(step: Step) -> Callable[..., Any]:
    """Return the step's operator as a function of its tensors."""
    op, args, kwargs, count = operators.kernel(step.op), step.args, step.kwargs, len(step.inputs)
    if all(isinstance(arg, Ref) for arg in args[:count]) and len(args) >= count:
        rest = args[count:]
        return (lambda *inputs: op(*inputs, *rest, **kwargs)) if rest or kwargs else op

    def run(*inputs: Tensor) -> Any:
        given = iter(inputs)

        def filled(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return [filled(item) for item in arg]
            return next(given) if isinstance(arg, Ref) else arg

        return op(*filled(args), **{key: filled(arg) for key, arg in kwargs.items()})

    return run


def _pulls(step: Step) -> list[Pull | None]:
    """Write out the derivatives of which perceptrons are made."""
    op, (_, *rest), options = step.op, step.args, step.kwargs
    if op is aten.add.Tensor and not options:
        return [lambda slope, *_: slope] * 2
    if op is aten.mul.Tensor and not isinstance(rest[0], Ref):
        return [lambda slope, *_: slope * rest[0]]
    # A gate is a constant: tracking it would send zeros through the second-order pass.
    rules: dict[Any, Pull] = {
        aten.relu: lambda g, y, _: _GATE(g, y.detach(), 0),
        aten.leaky_relu: lambda g, _, x: aten.leaky_relu_backward(g, x.detach(), rest[0], False),
        aten.gelu: lambda g, _, x: aten.gelu_backward.default(g, x, **options),
        aten.tanh: lambda g, y, _: aten.tanh_backward.default(g, y),
        aten.sigmoid: lambda g, y, _: aten.sigmoid_backward.default(g, y),
    }
    return [rules.get(op.overloadpacket)]
