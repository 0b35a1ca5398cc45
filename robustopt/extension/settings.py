"""The base class of every settings object."""

from collections.abc import Collection, Iterable
from typing import Any

import pydantic

from robustopt.extension.discovery import hint


class Settings(pydantic.BaseModel):
    """Frozen, keyword-only settings that check their values and refuse unknown keys."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True
    )

    def replace(self, **changes: Any) -> Any:
        """Return a checked copy with some settings changed."""
        return type(self)(**{**dict(self), **changes})

    @pydantic.model_validator(mode="before")
    @classmethod
    def _knows_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            check_keys(values, cls.model_fields)
        return values


class Defaulted:
    """Knows which keywords of its constructor were given, and which were left to their defaults."""

    given: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        vars(made)["given"] = set(kwargs)
        return made


def check_keys(given: Iterable[Any], known: Collection[str]) -> None:
    """Refuse an unknown key, naming the nearest known one."""
    for key in given:
        if key not in known:
            raise ValueError(f"unknown setting {key!r}. {hint(str(key), known)}")


def explain(error: pydantic.ValidationError) -> str:
    """Return one line for each bad setting."""
    lines = []
    for problem in error.errors():
        place, text = ".".join(map(str, problem["loc"])), problem["msg"]
        if problem["type"] == "value_error":
            text = text.removeprefix("Value error, ")
        elif not problem["type"].startswith("missing"):
            text = f"{text}, not {problem['input']!r}"
        lines.append(f"{place}: {text}" if place else text)
    return "\n".join(lines)
