"""The core stands in floors and knows no plugin, and plugins use only public names."""

import ast
import graphlib
import re
import subprocess
import sys

import robustopt as ro

FLOORS = [
    {"_torch"},
    {"extension"},
    {"tasks", "objectives", "site"},
    {"algorithms"},
    {"rule", "learner", "adversaries"},
    {"batching"},
    {"learners"},
    {"joining"},
    {"engine"},
    {"adapter", "sharpness"},
    {"experiments", "cli", "commands", "builtin", "testing", "__init__", "__main__"},
]


def nodes(folder):
    files = [folder] if folder.is_file() else list(folder.rglob("*.py"))
    assert files
    return [node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8")))]


def imported(folder):
    names = set()
    for node in nodes(folder):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    return names


def test_the_core_imports_no_plugin_and_none_of_their_libraries(root):
    packages = {name.split(".")[0] for name in imported(root / "robustopt")}
    assert not packages & {"torch_geometric", "learn2learn", "gensim", "networkx"}
    assert not [name for name in packages if name.startswith("robustopt_")]


def test_each_floor_of_the_core_uses_only_those_below_and_no_import_is_circular(root):
    floor = {name: height for height, names in enumerate(FLOORS) for name in names}
    uses = {
        ".".join(file.relative_to(root).with_suffix("").parts): {
            name for name in imported(file) if name.startswith("robustopt.")
        }
        for file in root.glob("robustopt/**/*.py")
    }
    for module, others in uses.items():
        upwards = [o for o in others if floor[o.split(".")[1]] > floor[module.split(".")[1]]]
        assert not upwards, module
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) >= len(uses)


def test_private_names_of_torch_stand_in_one_folder(root):
    private = re.compile(
        r"torch[\w.]*\._[A-Za-z]|\._(parameters|buffers|modules|schema|\w+_hooks)\b"
    )
    files = [*root.glob("robustopt/**/*.py"), *root.glob("plugins/**/*.py")]
    assert {file.parent.name for file in files if private.search(file.read_text("utf-8"))} == {
        "_torch"
    }


def test_plugins_use_only_public_names(root):
    for plugin in (file.parent for file in root.glob("plugins/*/plugin.py")):
        inner = {name for name in imported(plugin) if name.startswith("robustopt") and "." in name}
        inner.discard("robustopt_io.options")
        assert {name.split(".")[0] for name in inner} <= {plugin.name}
        used = {
            node.attr
            for node in nodes(plugin)
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "ro"
        }
        assert used <= set(ro.__all__)


def test_help_loads_no_heavy_library():
    code = (
        "import sys; from robustopt.cli import main; main(['--help'], standalone_mode=False);"
        "assert not {'torch', 'torch_geometric', 'pandas', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_building_an_adapter_imports_no_command_line():
    code = (
        "import sys, torch, robustopt as ro;"
        "ro.AdversarialAdapter(ro.MAML(torch.nn.Linear(1, 1), 0.1), torch.dist);"
        "print(*(name for name in sys.modules if name.startswith(('robustopt', 'click'))))"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    )
    assert "robustopt_graph.plugin" in loaded.stdout
    assert not re.findall(r"click|\.cli\b|\.command|\.options", loaded.stdout)


def test_the_package_for_files_needs_no_other_plugin(root):
    packages = {name.split(".")[0] for name in imported(root / "plugins/robustopt_io")}
    assert {name for name in packages if name.startswith("robustopt_")} == {"robustopt_io"}
