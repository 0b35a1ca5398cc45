"""Refuses work that the machine cannot hold, before it starts."""

import psutil


def require_memory(work: str, floats: int) -> None:
    needed, present = 4 * floats / 1e9, psutil.virtual_memory().total / 1e9
    if needed > present:
        raise MemoryError(
            f"{work} needs about {needed:.0f} GB for this graph, and the machine has "
            f"{present:.0f} GB. Use fewer nodes or features."
        )
