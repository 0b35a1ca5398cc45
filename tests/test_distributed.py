"""Two real processes, over gloo on the loopback interface."""

import os
import signal
import subprocess
import sys
import time

import torch

import robustopt as ro

JOB = """
dataset: digits
backbone: sgc
sampler: {{name: episodes, max_splits: 2}}
sharpness: {{probability: 0.5}}
training: {{steps: {steps}, tasks: 4, validate_every: 5, validation_tasks: 4}}
methods: [robust]
episodes: 4
output: {output}
"""


def job(folder, name, steps):
    (path := folder / f"{name}.yaml").write_text(JOB.format(steps=steps, output=folder / name))
    return path


def weights(folder, name):
    return torch.load(folder / name / "robust/checkpoint.pt")["state"]["learner"]


def test_two_processes_reach_the_parameters_of_one(tmp_path):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [
        sys.executable,
        *launch.split(),
        "-m",
        "robustopt",
        "train",
        job(tmp_path, "two", 10),
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        command, env=os.environ | loopback, capture_output=True, text=True, timeout=200
    )
    assert done.stdout.count("robust ") == 2, done.stderr  # One table: a header and a row.
    ro.Config.load(job(tmp_path, "one", 10)).run(progress=False)
    torch.testing.assert_close(*(weights(tmp_path, n) for n in ("one", "two")), atol=1e-4, rtol=0)


def test_a_killed_run_resumes_to_the_same_parameters(tmp_path):
    command = [sys.executable, "-m", "robustopt", "train", job(tmp_path, "killed", 10**6)]
    log, threads = tmp_path / "killed/robust/metrics.csv", {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=os.environ | threads, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 3):
            time.sleep(0.05)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    steps = int(log.read_text().splitlines()[-1].split(",")[0]) + 10
    for name in "killed", "whole":
        ro.Config.load(job(tmp_path, name, steps)).run(progress=False)
    torch.testing.assert_close(*(weights(tmp_path, n) for n in ("killed", "whole")), atol=0, rtol=0)
