"""Time and memory, measured so that ratios within one run are fair."""

import statistics
import time

import torch


def race(runners, seconds, device="cpu"):
    """Return each runner's median time. They take turns, so that drift hits all alike."""
    times = {name: [] for name in runners}
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or min(map(len, times.values())) < 3:
        for name, run in runners.items():
            turn_ends = time.perf_counter() + 0.05
            while (start := time.perf_counter()) < turn_ends:
                run()
                synchronize(device)
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) for name, found in times.items()}


def peak_megabytes(run, device="cpu"):
    """Return the most memory that torch holds for one call, beyond what it held before."""
    if torch.device(device).type != "cpu":
        backend = torch.get_device_module(device)
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
        run()
        return (backend.max_memory_allocated(device) - before) / 1e6
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 1e6


def table(header, rows):
    """Print a Markdown table, each row as it arrives."""
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
