"""A trace of what a function of a module computes, and the check that it still holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robustopt._torch.borrowing import LENDER, RandomState, setting
from robustopt._torch.trees import tree_flatten, tree_map
from robustopt.batching.guards import PLAIN, UNTRACED, Call, Changed, Guard, Refusal, Watch
from robustopt.batching.nodes import Step
from robustopt.batching.survey import Double, Survey
from robustopt.batching.tracer import Tracer

Function = Callable[..., Any]
"""``function(model, *arguments)``"""

UNSTEADY = "does not do the same in every pass"


@dataclass(frozen=True, eq=False)
class Trace:
    """Straight-line steps on numbered values, for one task.

    Attributes:
        steps: The operations, in order.
        values: The shape and type of each value, as a tensor without memory.
        sources: The value of each given tensor: first the arguments', then those that were found.
        names: The name of each given tensor in the model, if it has one.
        literals: The values that were made from Python numbers.
        counters: Given integers to which a pass adds, each with the amount.
        results: The leaves of the result, with a `Ref` for each tensor.
        structure: The containers around those leaves.
        example: The leaves of the real result.
        marks: What the marked layer returned, each time it ran: a value, or None for no tensor.
        reads_sizes: Whether Python got to see the size of an input, or of what follows from one.
        calls: The torch functions that Python called.
    """

    steps: list[Step]
    values: list[Tensor]
    sources: list[int]
    names: list[str | None]
    literals: dict[int, Tensor]
    counters: list[tuple[int, int]]
    results: list[Any]
    structure: Any
    example: Any
    marks: list[int | None]
    reads_sizes: bool
    calls: list[Call]
    _token: object
    _kinds: list[Any]
    _ending: Any

    @classmethod
    def of(
        cls,
        function: Function,
        survey: Survey,
        arguments: Sequence[Any],
        mark: str | None,
    ) -> tuple["Trace", list[Tensor]]:
        """Trace a function on a double of the module. Return the given tensors too.

        Args:
            function: What to trace.
            survey: The module, its first argument. It stays as it is.
            arguments: Its other arguments.
            mark: The name of a layer whose output is of interest.

        Raises:
            Refusal: If steps cannot say all that the function does.
        """
        double = Double(survey, mark)
        first, second, before = Tracer(double.names), Tracer(double.names), RandomState()
        example, ending = _run(first, function, double, arguments)
        leaves, structure = tree_flatten(example)
        results = [first.value(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        marks = [first.number(out) if isinstance(out, Tensor) else None for out in double.marked]
        if (
            _run(second, function, double, arguments)[1] != ending
            or [call.signature for call in first.calls] != [call.signature for call in second.calls]
            or list(map(id, first.given)) != list(map(id, second.given))
        ):
            raise Refusal(UNSTEADY)
        names = [kind[0] for kind in first.kinds]
        parts = first.steps, first.values, first.sources, names, first.literals, first.counters
        told = results, structure, example, marks, first.reads_sizes
        trace = cls(*parts, *told, first.calls, first.token, first.kinds, ending)
        # Another thread may draw numbers too, but hardly during each of many passes.
        for _ in range(8):
            if not before.has_moved():
                return trace, double.originals(first.given)
            torch.rand((), device="cpu")  # Now a pass that seeds torch moves it again.
            before = RandomState()
            trace.repeated(function, survey, arguments, mark)
        raise Refusal("draws random numbers in Python or NumPy, or seeds torch")

    def repeated(
        self,
        function: Function,
        survey: Survey,
        arguments: Sequence[Any],
        mark: str | None,
    ) -> list[Tensor] | None:
        """Return today's given tensors, or None if the function now does something else."""
        double = Double(survey, mark)
        guard = Guard(self._token, double.names, self.calls, self._kinds)
        try:
            ending = _run(guard, function, double, arguments)[1]
        except Changed:
            return None
        same = ending == self._ending and next(guard.remaining, None) is None
        return double.originals(guard.given) if same else None


def _run(watch: Watch, function: Function, double: Double, arguments: Any) -> tuple[Any, Any]:
    """Return the function's result, and a description of it and of what else it left behind."""
    for leaf in _leaves(arguments)[0]:
        if isinstance(leaf, Tensor):
            watch.place(leaf)
    double.marked.clear()
    with torch.enable_grad(), setting(LENDER, None), watch:
        result = function(double.module, *arguments)
    if isinstance(result, Mapping):
        result = tree_map(lambda v: v if isinstance(v, (Tensor, *PLAIN)) else UNTRACED, result)
    leaves, structure = _leaves([result])
    marks = [watch.number(out) for out in double.marked if isinstance(out, Tensor)]
    return result, (watch.encode(leaves), structure, marks, double.written(), watch.reads_sizes)


def _leaves(values: Sequence[Any]) -> tuple[Sequence[Any], Any]:
    return (values, None) if all(isinstance(v, Tensor) for v in values) else tree_flatten(values)
