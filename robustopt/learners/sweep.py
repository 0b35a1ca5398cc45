"""A backward pass written out, where a call to autograd would cost more than the arithmetic.

It is made of differentiable operations, so autograd still gives the second order.
"""

from collections.abc import Collection, Iterable
from operator import itemgetter
from typing import Any

from torch import Tensor

from robustopt.learners.circuit import Circuit, Values, live
from robustopt.learners.nodes import Pull


class Sweep:
    """Carries a slope from a circuit's one output back to some of its values."""

    def __init__(self, output: int, steps: list[tuple[int, Any, list[tuple[int, Pull]]]]) -> None:
        self._output, self._steps = output, steps

    @classmethod
    def of(cls, circuit: Circuit, wanted: Iterable[int]) -> "Sweep | None":
        """Return the sweep to these values, or None if a derivative on the way is missing."""
        if not circuit.is_single:
            return None
        alive, steps = live(circuit.nodes, wanted), []
        reached: set[int] = {circuit.outputs[0]}
        for node in reversed(circuit.nodes):
            places = [place for place, value in enumerate(node.inputs) if value in alive]
            if places and node.kind != "stop" and not reached.isdisjoint(node.outputs):
                pulls = [node.pulls[p] if p < len(node.pulls) else None for p in places]
                if None in pulls:
                    return None
                inputs = [node.inputs[place] for place in places]
                read = itemgetter(node.outputs[0], *node.inputs)
                steps.append((node.outputs[0], read, list(zip(inputs, pulls, strict=True))))
                reached.update(inputs)
        return cls(circuit.outputs[0], steps)  # type: ignore[arg-type]

    def __call__(
        self, values: Values, slope: Tensor, wanted: Collection[int]
    ) -> list[Tensor | None]:
        slopes = {self._output: slope}
        for output, read, pulls in self._steps:
            given = slopes[output], *read(values)
            for number, pull in pulls:
                slope = pull(*given)
                slopes[number] = slopes[number] + slope if number in slopes else slope
        return [slopes.get(number) for number in wanted]
