"""Recurrent layers written out as linear layers and gates, since their kernels do not batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustopt._torch.dispatch import aten
from robustopt.batching.rules import rewrite

State = Sequence[Tensor]
Gates = Callable[[Tensor, Tensor, State], State]
"""``gates(from_input, from_hidden, state)`` gives the next state, the hidden part first."""


def _lstm(x: Tensor, h: Tensor, state: State) -> State:
    both = x + h
    enter, forget, _, leave = both.sigmoid().chunk(4, -1)
    cell = torch.addcmul(forget * state[1], enter, both.chunk(4, -1)[2].tanh())
    return leave * cell.tanh(), cell


def _gru(x: Tensor, h: Tensor, state: State) -> State:
    (x_gates, x_new), (h_gates, h_new) = (v.split(2 * state[0].shape[-1], -1) for v in (x, h))
    reset, keep = (x_gates + h_gates).sigmoid().chunk(2, -1)
    new = torch.addcmul(x_new, reset, h_new).tanh()
    return (torch.addcmul(new, keep, state[0] - new),)


def _cell(gates: Gates, x: Tensor, state: Any, into: Tensor, again: Tensor, *biases: Any) -> Any:
    state, biases = [state] if isinstance(state, Tensor) else state, (*biases, None, None)
    state = gates(F.linear(x, into, biases[0]), F.linear(state[0], again, biases[1]), state)
    return state[0] if len(state) == 1 else tuple(state)


def _layers(gates: Gates, x: Tensor, start: Any, weights: list[Tensor], *settings: Any) -> Any:
    has_biases, depth, dropout, train, both_ways, batch_first = settings
    start, each = [start] if isinstance(start, Tensor) else start, 4 if has_biases else 2
    ways, time, ends = 1 + both_ways, int(batch_first), []
    if len(weights) != depth * ways * each:
        return NotImplemented
    for layer in range(depth):
        outputs = []
        for index in range(layer * ways, (layer + 1) * ways):
            own: Any = weights[index * each : (index + 1) * each]
            into, again, biases = own[0], own[1], own[2:] or (None, None)
            order, hidden = -1 if index % ways else 1, []
            state: State = [part[index] for part in start]
            for step in F.linear(x, into, biases[0]).unbind(time)[::order]:
                state = gates(step, F.linear(state[0], again, biases[1]), state)
                hidden.append(state[0])
            outputs.append(torch.stack(hidden[::order], time))
            ends.append(state)
        x = torch.cat(outputs, -1) if both_ways else outputs[0]
        x = torch.dropout(x, dropout, train and layer < depth - 1)
    return x, *(torch.stack(parts) for parts in zip(*ends, strict=True))


_GATES: dict[str, Gates] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, _: [(x + h).tanh()],
    "rnn_relu": lambda x, h, _: [(x + h).relu()],
}

for _name, _gates in _GATES.items():
    rewrite(getattr(aten, _name).input)(partial(_layers, _gates))
    rewrite(getattr(aten, f"{_name}_cell").default)(partial(_cell, _gates))
