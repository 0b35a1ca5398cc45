import pytest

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
