"""Finds the installed plugins, and the factories that they offer by name."""

import difflib
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from robustopt.extension import hooks

KINDS = ("datasets", "backbones", "samplers", "adversaries", "learners", "commands")
_BUILTIN = EntryPoint("robustopt", "robustopt.builtin", "robustopt")


class Registry(pluggy.PluginManager):
    """The core's plugin and those in the ``robustopt`` entry-point group.

    Attributes:
        failures: Why a plugin could not be used, by its name. The others work regardless.
    """

    def __init__(self) -> None:
        super().__init__("robustopt")
        self.failures: dict[str, str] = {}
        self.add_hookspecs(hooks)
        for entry in _BUILTIN, *entry_points(group="robustopt"):
            # Two distributions may give their entry points the same name.
            taken = self.has_plugin(entry.name)
            name = f"{entry.name} ({entry.value})" if taken else entry.name
            try:
                self.register(entry.load(), name)
                self.check_pending()
            except Exception as error:
                if self.has_plugin(name):
                    self.unregister(name=name)
                self._report(name, error)

    def offers(self, kind: str) -> dict[str, dict[str, Callable[..., Any]]]:
        """Return ``{name: {plugin: factory}}`` for one of `KINDS`."""
        found: dict[str, dict[str, Callable[..., Any]]] = {}
        for implementation in getattr(self.hook, f"robustopt_{kind}").get_hookimpls():
            try:
                for name, factory in implementation.function().items():
                    found.setdefault(name, {})[implementation.plugin_name] = factory
            except Exception as error:
                self._report(implementation.plugin_name, error)
        return dict(sorted(found.items()))

    def factory(self, kind: str, name: str) -> Callable[..., Any]:
        """Return the factory that one plugin, and only one, offers under a name."""
        offers = self.offers(kind)
        if name not in offers:
            broken = [f" Plugin {plugin!r} failed: {why}" for plugin, why in self.failures.items()]
            raise ValueError(
                f"{name!r} is not among the {kind}. {hint(name, offers)}" + "".join(broken)
            )
        if len(offers[name]) > 1:
            plugins = " and ".join(map(repr, offers[name]))
            raise ValueError(f"Plugins {plugins} both offer {name!r} in {kind}. Uninstall one.")
        return next(iter(offers[name].values()))

    def answer(self, hook: str, learner: Any) -> tuple[Any, pluggy.HookImpl | None]:
        """Return the first answer about a learner, and its giver. A plugin that raises has none."""
        found = getattr(self.hook, f"robustopt_{hook}").get_hookimpls()
        plain = [each for each in found if not (each.wrapper or each.hookwrapper)]
        for asked in reversed(plain):
            others = [each.plugin for each in plain if each is not asked]
            try:
                answer = self.subset_hook_caller(f"robustopt_{hook}", others)(learner=learner)
            except Exception as error:
                self._report(asked.plugin_name, error)
            else:
                if answer is not None:
                    return answer, asked
        return None, None

    def _report(self, plugin: str, error: Exception) -> None:
        if plugin not in self.failures:
            self.failures[plugin] = f"{type(error).__name__}: {error}"
            warnings.warn(f"Plugin {plugin!r} failed: {self.failures[plugin]}", stacklevel=2)


@cache
def registry() -> Registry:
    """Return the process's plugins. ``registry().register(module)`` adds one without installing."""
    return Registry()


def hint(word: str, known: Iterable[str]) -> str:
    """Name the nearest of the known words, or list them all."""
    known = sorted(known)
    near = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known) or 'none'}."
