"""Operations that broadcast entry by entry, and those that draw random numbers."""

from typing import Any

import torch
from torch import Tensor

from robustopt._torch.dispatch import aten, kernel
from robustopt.batching.guards import Refusal
from robustopt.batching.nodes import VJP, Builder, Ref, Step
from robustopt.batching.rules import bound, rewrite, rule

_GATE = kernel(aten.threshold_backward.default)


@rule(
    """add _to_copy masked_fill where gelu silu mish elu celu softplus hardtanh hardswish leaky_relu
    threshold log_sigmoid _prelu_kernel floor_divide rsub zeros_like ones_like full_like fill
    zero"""
)
def elementwise(b: Builder, step: Step, kind: str = "") -> int:
    if len(step.outputs) > 1 or step.op in (aten.fill.Tensor, aten.copy.default):
        raise Refusal(f"uses {step.op.name()}, which is not known to batch exactly")
    shape, dtype = b.shapes[step.outputs[0]], b.dtypes[step.outputs[0]]
    inputs = [
        b.reshaped(v, (1,) * (len(shape) - len(b.shapes[v])) + b.shapes[v]) if v in b.batched else v
        for v in step.inputs
    ]
    alike = all(b.shapes[v] == shape for v in inputs if v in b.batched)
    vjps = _vjps(step) if alike else ()
    step = step._replace(kwargs={k: v for k, v in step.kwargs.items() if k != "memory_format"})
    result = b.apply(bound(step), inputs, shape, dtype, vjps=vjps, rowwise=True, kind=kind)
    # A number for each task is no longer a scalar, and would take part in type promotion.
    is_mixed = len({b.dtypes[v] for v in inputs} - {torch.bool}) > 1
    return b.converted(result, result) if is_mixed else result


@rule("rand_like randn_like bernoulli dropout", always=True)
def random_like(b: Builder, step: Step) -> int:
    first, *rest = step.args
    return elementwise(b, step._replace(args=(Ref(b.broadcast(first)), *rest)), "random")


@rule("rand randn", always=True)
def random(b: Builder, step: Step) -> int:
    def draw(tasks: int) -> Tensor:
        return step.op([tasks, *step.args[0]], **step.kwargs)

    (out,) = step.outputs
    return b.apply(draw, [b.tasks], b.shapes[out], b.dtypes[out], kind="random")


@rewrite(aten.feature_dropout.default)
def feature_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    channels = x.new_ones(*x.shape[:2], *[1] * (x.ndim - 2))
    return x * torch.dropout(channels, p, True) if train and p else x


@rewrite(aten.masked_fill.Tensor)
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, value.to(x), x)


@rewrite(aten.masked_fill_.Tensor)
def masked_fill_in_place(*_: Any) -> Any:
    raise Refusal("fills a tensor in place with another")


@rewrite(aten.new_zeros.default, aten.new_empty.default, aten.new_full.default)
def new(like: Tensor, size: Any, value: Any = 0, **options: Any) -> Tensor:
    """Make a tensor that is like another without depending on it."""
    dtype, device = (options.get(key) or getattr(like, key) for key in ("dtype", "device"))
    return torch.full(size, value, dtype=dtype, device=device)


@rewrite(aten.new_ones.default)
def new_ones(like: Tensor, size: Any, **options: Any) -> Tensor:
    return new(like, size, 1, **options)


def _vjps(step: Step) -> list[VJP | None]:
    """Write out the derivatives of which perceptrons are made."""
    op, (_, *rest), options = step.op, step.args, step.kwargs
    if op is aten.add.Tensor and not options:
        return [lambda grad, *_: grad] * 2
    if op is aten.mul.Tensor and not isinstance(rest[0], Ref):
        return [lambda grad, *_: grad * rest[0]]
    # A gate is a constant: tracking it would send zeros through the second-order pass.
    rules: dict[Any, VJP] = {
        aten.relu: lambda g, y, _: _GATE(g, y.detach(), 0),
        aten.leaky_relu: lambda g, _, x: aten.leaky_relu_backward(g, x.detach(), rest[0], False),
        aten.gelu: lambda g, _, x: aten.gelu_backward.default(g, x, **options),
        aten.tanh: lambda g, y, _: aten.tanh_backward.default(g, y),
        aten.sigmoid: lambda g, y, _: aten.sigmoid_backward.default(g, y),
    }
    return [rules.get(op.overloadpacket)]
