import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
from reference import random_tasks
from robustopt.extension.discovery import Registry

OFFER = "import robustopt\n@robustopt.hookimpl\ndef robustopt_{}(): return {{'{}': dict}}\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, code):
        (tmp_path / f"{name}.py").write_text(code)
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[robustopt]\n{name} = {name}\n")

    return write


@pytest.mark.parametrize(
    ("name", "code"),
    [("broken", "import no_such_module"), ("misspelt", OFFER.format("bones", "x"))],
)
def test_a_plugin_that_fails_is_named_and_the_others_work(install, name, code):
    install(name, code)
    with pytest.warns(UserWarning, match=f"Plugin '{name}' failed"):
        registry = Registry()
    assert registry.factory("backbones", "sgc").__name__ == "SGC"


def test_a_duplicate_name_names_both_plugins(install):
    install("rival", OFFER.format("backbones", "sgc"))
    with pytest.raises(ValueError, match=r"(?=.*'rival')(?=.*'graph').*both offer 'sgc'"):
        Registry().factory("backbones", "sgc")


@pytest.fixture
def register():
    plugins = []

    def add(**hooks):
        plugins.append(
            type("Plugin", (), {k: staticmethod(ro.hookimpl(v)) for k, v in hooks.items()})()
        )
        ro.registry().register(plugins[-1], "trial")

    yield add
    ro.registry().unregister(plugins[0])
    ro.registry().failures.pop("trial", None)


@pytest.mark.parametrize("hook", ["descent", "update", "objective"])
def test_a_plugin_that_raises_breaks_no_other_adapter(register, hook):
    register(**{f"robustopt_{hook}": lambda learner: learner.mine})
    with pytest.warns(UserWarning, match="trial"):
        robust = ro.AdversarialAdapter(ro.MAML(nn.Linear(30, 2), 0.1), F.cross_entropy)
    assert robust.explain(random_tasks()).kind == "span"


def test_a_third_partys_update_is_used_where_a_descent_is_known(register):
    register(robustopt_update=lambda learner: lambda clone, loss, order: clone.adapt(0 * loss))
    maml, tasks = ro.MAML(nn.Linear(30, 2), 0.1), random_tasks()
    torch.testing.assert_close(
        ro.AdversarialAdapter(maml, F.cross_entropy).predict(tasks), maml(tasks.query_x)
    )
