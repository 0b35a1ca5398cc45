"""Time training on Conv4 in one and in two processes, of one thread each."""

import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import robustopt as ro
from meta_gradient import conv4, wrapped
from timing import table

STEPS = 20


def train(rank, processes, folder, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=processes)
    with ro.seeded(0):
        work = conv4(32)
    robust, tasks = wrapped(work), work.tasks[rank::processes]
    adam = torch.optim.Adam(robust.parameters())
    optimizer = ro.SharpnessMetaOptimizer(adam, distributed=processes > 1)
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        optimizer.step(lambda: robust.backward(tasks))
        times.append(time.perf_counter() - start)
    if rank == 0:
        results.put(32 / sorted(times)[STEPS // 2])
    dist.destroy_process_group()


if __name__ == "__main__":
    results, speeds = mp.get_context("spawn").SimpleQueue(), {}
    for processes in 1, 2:
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(train, (processes, folder, results), processes)
        speeds[processes] = results.get()
    rows = [(n, f"{speed:.0f}", f"{speed / speeds[1]:.2f}x") for n, speed in speeds.items()]
    table(["Processes", "Tasks a second", "Speed"], rows)
