"""Runs one task's computation for all tasks at once: trace, lower to a graph, guard, backward."""
