"""Training across the processes of ``torch.distributed``."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


def rank_and_size() -> tuple[int, int]:
    """Return this process's rank and the number of processes: ``(0, 1)`` when it is alone."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


@contextmanager
def launched(device: torch.device | str) -> Iterator[int]:
    """Join the other processes if ``torchrun`` started this one, and yield its rank."""
    joining = dist.is_available() and dist.is_torchelastic_launched() and not dist.is_initialized()
    if joining:
        on_gpu = torch.device(device).type == "cuda"
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl" if on_gpu and dist.is_nccl_available() else "gloo")
    try:
        yield rank_and_size()[0]
    finally:
        if joining:
            dist.destroy_process_group()


def average_numbers(numbers: Tensor, device: torch.device) -> Tensor:
    """Return the mean over the processes, which talk through tensors on this device."""
    size = rank_and_size()[1]
    if size > 1:
        dist.all_reduce(numbers := numbers.to(device, copy=True))
    return numbers / size


def average_gradients(weights: Sequence[Tensor]) -> None:
    """Replace each ``.grad`` by its mean over the processes, in one message."""
    weights = [weight for weight in weights if weight.requires_grad]
    grads = [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in weights]
    # A weight that no process used keeps no gradient, or momentum and decay would move it.
    used = grads[0].new_tensor([weight.grad is not None for weight in weights])
    message = torch.cat([*(grad.flatten() for grad in grads), used])
    dist.all_reduce(message)
    *means, used = (message / dist.get_world_size()).split([*(s.numel() for s in grads), len(used)])
    for index, (weight, mean) in enumerate(zip(weights, means, strict=True)):
        if weight.grad is not None or used[index]:
            weight.grad = mean.view_as(weight).to(weight.dtype)
