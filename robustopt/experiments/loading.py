"""Reads YAML as data, at a cost that its length bounds."""

import math
from typing import IO, Any

import yaml

_DEEPEST, _LARGEST = 20, 20_000


def load_yaml(file: IO[bytes]) -> Any:
    return yaml.load(file, _Loader)


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, and aliases or nesting that would blow up."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self._depth = self._count = 0
        self._sizes: dict[yaml.Node, float] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        start, is_alias = self._count, self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > _DEEPEST:
            raise self._error(f"it nests deeper than {_DEEPEST} levels")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        # An alias inside its own anchor has no size yet, and would never end.
        self._count += self._sizes.get(node, math.inf) if is_alias else 1  # type: ignore[assignment]
        self._sizes[node] = self._count - start
        if self._count > _LARGEST:
            raise self._error(f"with its aliases written out, it holds over {_LARGEST} values")
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise self._error(f"{key.value!r} is given twice", key.start_mark)
                seen.add(key.value)
        return node

    def _error(self, problem: str, mark: Any = None) -> yaml.YAMLError:
        return yaml.MarkedYAMLError(None, None, problem, mark or self.get_mark())
