"""A backward pass written out, where a call to autograd would cost more than the arithmetic.

It is made of differentiable operations, so autograd still gives the second order.
"""

from collections.abc import Collection, Iterable
from operator import itemgetter
from typing import Any

from torch import Tensor

from robustopt.batching.graph import Graph, Values, live
from robustopt.batching.nodes import VJP


class Backward:
    """Carries a gradient from a graph's one output back to some of its values."""

    def __init__(self, output: int, steps: list[tuple[int, Any, list[tuple[int, VJP]]]]) -> None:
        self._output, self._steps = output, steps

    @classmethod
    def of(cls, graph: Graph, wanted: Iterable[int]) -> "Backward | None":
        """Return the backward to these values, or None if a derivative on the way is missing."""
        if not graph.is_single:
            return None
        alive, steps = live(graph.nodes, wanted), []
        reached: set[int] = {graph.outputs[0]}
        for node in reversed(graph.nodes):
            places = [place for place, value in enumerate(node.inputs) if value in alive]
            if places and node.kind != "stop" and not reached.isdisjoint(node.outputs):
                vjps = [node.vjps[p] if p < len(node.vjps) else None for p in places]
                if None in vjps:
                    return None
                inputs = [node.inputs[place] for place in places]
                read = itemgetter(node.outputs[0], *node.inputs)
                steps.append((node.outputs[0], read, list(zip(inputs, vjps, strict=True))))
                reached.update(inputs)
        return cls(graph.outputs[0], steps)  # type: ignore[arg-type]

    def __call__(
        self, values: Values, grad: Tensor, wanted: Collection[int]
    ) -> list[Tensor | None]:
        grads = {self._output: grad}
        for output, read, vjps in self._steps:
            given = grads[output], *read(values)
            for number, vjp in vjps:
                grad = vjp(*given)
                grads[number] = grads[number] + grad if number in grads else grad
        return [grads.get(number) for number in wanted]
