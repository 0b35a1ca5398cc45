"""Time each command and call as users run it, in a fresh process, and report its peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from timing import table

DATA, EXAMPLES = Path(os.environ["ROBUSTOPT_DATA"]), Path(__file__).parent.parent / "examples"
PAGES = DATA / "facebook-pages"

CALLS = """
import time, timeit, robustopt_graph as graph
data = graph.load_dataset({name!r})
data.y[data.y < 2] = -1
start = time.perf_counter()
model = graph.fit(data)
print(f"fit {{time.perf_counter() - start:.1f}} s;", end=" ")
for nodes, what in (range(20), "20 nodes"), (range(len(data.y)), "all"):
    seconds = min(timeit.repeat(lambda: model.predict({{0: "a", 1: "b"}}, nodes), number=1))
    print(f"predict {{what}} {{1000 * seconds:.0f}} ms;", end=" ")
"""


def measure(arguments):
    start = time.perf_counter()
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], **quiet) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    seconds, megabytes = time.perf_counter() - start, usage.ru_maxrss / 1000
    return f"{seconds:.2f}", f"{megabytes:.0f}", printed.strip("; ") * (arguments[0] == "-c")


def jobs(folder):
    pd.read_csv(PAGES / "facebook_target.csv")[::10].to_csv(folder / "labels.csv", index=False)
    command = ["-m", "robustopt"]
    classify = [*command, "classify", "--out", folder / "out.csv"]
    classify += ["--edges", PAGES / "facebook_edges.csv", "--features", PAGES / "facebook.json"]
    return {
        "`--help`": [*command, "--help"],
        "`train`, the quickstart": [*command, "train", EXAMPLES / "quickstart.yaml"],
        "`examples/meta_sgc_cora.py`": [EXAMPLES / "meta_sgc_cora.py"],
        "`evaluate`, Cora": [*command, "evaluate", "--dataset", "cora"],
        "`classify`, Facebook, a tenth labelled": [*classify, "--labels", folder / "labels.csv"],
        "`classify`, Facebook, all labelled": [
            *classify,
            "--labels",
            PAGES / "facebook_target.csv",
        ],
        "Python, Cora": ["-c", CALLS.format(name="cora")],
        "Python, Coauthor-CS": ["-c", CALLS.format(name="coauthor-cs")],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rows = ([name, *measure(job)] for name, job in jobs(Path(folder)).items())
        table(["Job", "Seconds, with start-up", "Peak MB", "Of which"], rows)
