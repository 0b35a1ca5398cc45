"""Compares each rule with a loop over tasks, on the samples of torch's own operator database.

It prints the faults and the untested rules as JSON. An argument sets how many samples of each
operator are taken. It is a script because importing the database changes torch's global settings.
"""

import json
import sys
import warnings
from contextlib import suppress

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import SampleInput, op_db

from robustopt._torch.trees import tensors, tree_flatten, tree_unflatten
from robustopt.batching.graph import Graph
from robustopt.batching.guards import Differs, Refusal
from robustopt.batching.rules import RULES
from robustopt.batching.survey import Survey
from robustopt.batching.trace import Trace

SAMPLES = int(sys.argv[1]) if sys.argv[1:] else 3
UNDEFINED = "empty", "new_empty", "resize", "as_strided"


def samples(info, dtype, count):
    found = [
        sample
        for sample in info.sample_inputs("cpu", dtype)
        if all(t.numel() and t.layout is torch.strided for t in tensors(arguments(sample)))
    ]
    return [found[n] for n in torch.randperm(len(found))[:count]]


def arguments(sample):
    return sample.input, sample.args, sample.kwargs


def derivatives(outputs, inputs):
    """Return the outputs, and two derivatives along fixed directions, as far as torch has them."""
    found = [outputs]
    for _ in range(2):
        parts = [part for part in found[-1] if part.requires_grad]
        ways = [torch.arange(p.numel()).cos().view(p.shape).to(p) for p in parts]
        with suppress(RuntimeError):
            found.append(
                torch.autograd.grad(parts, inputs, ways, True, True, materialize_grads=True)
            )
    return found


def compare(function, sample, shared):
    """Batch all of a sample's tensors but the shared ones. Return the operators that ran."""
    leaves, structure = tree_flatten(arguments(sample))
    leaves = [leaf.detach().clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
    places = [n for n, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    if not (batched := [n for n in places if n not in places[shared]]):
        return set()

    def run(_, *given):
        own = dict(zip(batched, given, strict=True))
        first, args, kwargs = tree_unflatten(
            [own.get(*pair) for pair in enumerate(leaves)], structure
        )
        return tensors(function(first, *args, **kwargs))

    batch = [leaves[n] for n in batched]
    batch = [torch.stack([x, x * 0.9 if x.is_floating_point() else x]) for x in batch]
    try:
        trace, given = Trace.of(run, Survey(nn.Module()), [x[0] for x in batch], None)
        graph = Graph(trace, len(batch))
        inputs = [
            x.requires_grad_() for x in (*batch, *given[len(batch) :]) if x.dtype == torch.float64
        ]
        values = graph.opened(batch, given[len(batch) :], 2)
        graph.guards(list(values))
    except (Refusal, Differs):
        return set()

    def loop():
        each = [run(None, *(x[task] for x in batch)) for task in range(2)]
        return [torch.stack(parts) for parts in zip(*each, strict=True)]

    try:
        looped = loop()
    except RuntimeError:  # Torch does not differentiate with respect to some argument.
        while inputs:
            inputs.pop().requires_grad_(False)
        looped = loop()
    if not graph.draws:
        expected = derivatives(looped, inputs)
        found = derivatives(graph.result(graph.rest(graph.fixed_before(values))), inputs)
        for ours, theirs in zip(found, expected, strict=False):
            if all(part.isfinite().all() for part in theirs):
                loose = {} if inputs else {"rtol": 0.05, "atol": 0.1}
                torch.testing.assert_close(list(ours), list(theirs), **loose)
    return {step.op.overloadpacket for step in trace.steps}


def in_place(info):
    return lambda x, *args, **kwargs: info.inplace_variant(x.clone(), *args, **kwargs)


def main():
    faults, seen = {}, compare(lambda x: x[...], SampleInput(torch.rand(3).double()), slice(0))
    seen |= {torch.ops.aten.rand, torch.ops.aten.randn, torch.ops.aten.rand_like}  # See test_ops.
    warnings.simplefilter("ignore")
    for info in op_db:
        if info.name.startswith(UNDEFINED):
            continue
        torch.manual_seed(0)
        for dtype in torch.float64, torch.bfloat16, torch.int64, torch.bool:
            is_main = dtype == torch.float64
            ways = [(info.op, slice(0)), (info.op, slice(1)), (info.op, slice(1, None))]
            ways = ways[: 3 if is_main else 1] + [(in_place(info), slice(0))] * bool(
                info.inplace_variant
            )
            count = SAMPLES if is_main else 1 + SAMPLES // 8
            for sample in samples(info, dtype, count) if info.supports_dtype(dtype, "cpu") else ():
                for function, shared in ways:
                    try:
                        function(sample.input, *sample.args, **sample.kwargs)
                    except Exception:
                        continue
                    try:
                        seen |= compare(function, sample, shared)
                    except Exception as error:
                        faults[info.full_name] = (
                            f"{dtype} {shared} {sample.summary()}: {error!r:.200}"
                        )
    untested = sorted(map(str, RULES.keys() - seen))
    print(json.dumps({"faults": faults, "untested": untested}, indent=1))


if __name__ == "__main__":
    main()
