"""Refuses a graph that this process cannot hold, before any work starts."""

import robustopt as ro


def require_memory(work: str, floats: int) -> None:
    ro.require_memory(f"{work}, on this graph,", floats, "Use fewer nodes or features.")
