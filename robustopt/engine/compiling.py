"""Compiles a whole meta-gradient, which ``torch.compile`` cannot do for a model's forward alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from robustopt.algorithms.descent import Order
from robustopt.engine.run import AnyTasks, Engine, Job
from robustopt.learners.choice import is_autocast
from robustopt.tasks import Tasks


class Compiled:
    """Records the engine's operations once for each shape of batch, and compiles the record."""

    def __init__(self, engine: Engine, learner: torch.nn.Module) -> None:
        self._engine, self._learner = engine, learner
        self._graphs: dict[str, Callable[..., Any]] = {}

    def __call__(self, tasks: AnyTasks, order: Order) -> Tensor:
        """Return the summed meta-loss, whose ``backward()`` only hands out the gradients."""
        path, engine = self._engine.plan(tasks, Job(order))[0], self._engine
        if path.kind == "loop":
            raise ValueError(f"compile=True needs a batched learner, but {path.reason}.")
        assert isinstance(tasks, Tasks)
        leaves = tree_leaves(vars(tasks))
        given = [*self._learner.parameters(), *(x for x in leaves if isinstance(x, Tensor))]
        # Whatever the record takes for a constant must be part of its key.
        rates = [run.describe().rates.values() for run in engine.runs]
        places: dict[int, int] = {}
        key = repr(
            (
                order,
                is_autocast(given[0]),
                [layer.training for layer in self._learner.modules()],
                [[id(rate) if isinstance(rate, Tensor) else rate for rate in run] for run in rates],
                [(x.shape, x.dtype, x.requires_grad) for x in given],
                [x for x in leaves if not isinstance(x, Tensor)],
                # A tensor that is given twice becomes one input of the record.
                [places.setdefault(id(x), place) for place, x in enumerate(given)],
            )
        )
        if key not in self._graphs:
            self._graphs[key] = self._record(tasks, Job(order), given)
        with torch.no_grad():
            loss, slopes = self._graphs[key](*given)
        pairs = zip((x for x in given if x.requires_grad), slopes, strict=True)
        weights, slopes = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        return _Differentiated.apply(loss, slopes, *weights)

    def _record(self, tasks: Tasks, job: Job, given: list[Tensor]) -> Callable[..., Any]:
        from torch.fx.experimental.proxy_tensor import make_fx

        def run(*_: Tensor) -> Any:
            loss = torch.stack(list(self._engine.plan(tasks, job)[1] or ())).sum()
            wanted = [x for x in given if x.requires_grad]
            return loss.detach(), torch.autograd.grad(loss, wanted, allow_unused=True)

        with torch.random.fork_rng():
            run()  # The engine sizes its chunks on a first call, which must stay off the record.
            return torch.compile(make_fx(run)(*given), dynamic=False, fullgraph=True)


class _Differentiated(torch.autograd.Function):
    """A loss whose gradients are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, slopes: tuple[Tensor, ...], *_: Tensor) -> Tensor:
        ctx.slopes = slopes
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *scale: Tensor) -> Any:
        return None, None, *(scale[0] * slope for slope in ctx.slopes)
