"""Runs the code in the manual, each page from top to bottom in an empty folder."""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import networkx
import pandas
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

import robustopt as ro
import robustopt_graph
import robustopt_tail
import zoo
from robustopt.cli import main

ROOT = Path(__file__).parent.parent
FENCE = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
RUNNABLE = re.compile(r"^(```python|robustopt )", re.MULTILINE)
PAGES = {
    path.name: text
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if RUNNABLE.search(text := path.read_text("utf-8"))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    if "import learn2learn" in PAGES[page]:
        request.getfixturevalue("l2l")
    if "from_pretrained" in PAGES[page]:  # It downloads, as only runs with real data may.
        request.getfixturevalue("data_folder")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROBUSTOPT_DATA", raising=False)
    names = {"__name__": "__main__"}
    for language, title, code in FENCE.findall(PAGES[page]):
        if title:
            Path(title).write_text(code, "utf-8")
        elif language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "sh":
            for line in re.findall(r"^robustopt (.*)", code.replace("\\\n", " "), re.MULTILINE):
                done = CliRunner().invoke(main, shlex.split(line, True), catch_exceptions=False)
                assert done.exit_code == 0, done.output


@pytest.mark.parametrize(
    "name",
    [
        *(ro.AdversarialAdapter, ro.SharpnessMetaOptimizer, ro.MAML, ro.Tasks, ro.Episodes),
        *(robustopt_graph.fit, robustopt_graph.read_graph, robustopt_tail.refine),
    ],
)
def test_the_example_in_the_docstring_runs(name):
    modules = networkx, pandas, torch, robustopt_graph, robustopt_tail
    names = {"ro": ro, "F": F} | {module.__name__: module for module in modules}
    example = doctest.DocTestParser().get_doctest(name.__doc__, names, name.__name__, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def test_the_messages_that_the_manual_explains_exist():
    files = *ROOT.glob("robustopt/**/*.py"), *ROOT.glob("plugins/**/*.py")
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text("utf-8") for file in files))
    quoted = re.findall(r'^\*\*"(.*?)"', (ROOT / "docs/errors.md").read_text("utf-8"), re.MULTILINE)
    assert quoted and not [message for message in quoted if message not in source]


def test_the_readme_shows_the_lines_of_the_example_that_runs():
    readme = (ROOT / "README.md").read_text("utf-8")
    (change,) = [code for language, _, code in FENCE.findall(readme) if language == "diff"]
    for line in change.splitlines():
        script = ROOT / f"examples/learn2learn_{'before' if line[0] == '-' else 'after'}.py"
        assert line[1:] in script.read_text().splitlines()


def test_the_table_of_models_names_the_paths_that_are_tested():
    page = (ROOT / "docs/learners.md").read_text("utf-8")
    for name, kind in zoo.KINDS.items():
        reference = "learn2learn" if kind.l2l else "finite differences"
        assert f"| {name} | {kind.path} | {reference} |" in page
