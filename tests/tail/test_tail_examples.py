import runpy

from click.testing import CliRunner

import robustopt as ro
import robustopt_tail as tail


def test_the_slides_tables_have_a_row_for_every_method(root, graph, monkeypatch):
    monkeypatch.setattr(tail, "load_benchmark", lambda name: tail.Benchmark.of(graph))
    example = runpy.run_path(str(root / "examples/meta_tail2vec.py"))
    example["BASES"]["deepwalk"] = tail.DeepWalk(width=8, walks=2)
    example["BASELINES"]["Dropout"] = tail.Dropout(steps=1)
    done = CliRunner().invoke(example["main"], "--graph toy --base deepwalk --seeds 1 --steps 1")
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    assert rows[0][1:] == ["accuracy, all tails", "MRR", "Hit@1", "hits@10", "recall@20 |"]
    names = {row[0].removeprefix("| ") for row in rows}
    assert names >= {"Biased walk", "meta-tail2vec", "Rand-supp", "Default", *example["BASELINES"]}


def test_the_yaml_example_learns_to_predict_held_out_heads(root, monkeypatch):
    monkeypatch.chdir(root)
    config = ro.Config.load("examples/meta_tail2vec.yaml").replace(methods=["untrained", "robust"])
    untrained, robust = config.run(progress=False).results()
    assert robust["loss"] < untrained["loss"] / 2
