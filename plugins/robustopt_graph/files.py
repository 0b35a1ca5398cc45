"""The names of `robustopt_io` that this package offers too. Each loads when it is first used."""

from typing import Any

import robustopt_io

__all__ = robustopt_io.__all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(robustopt_io, name)
