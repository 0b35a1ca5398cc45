"""Runs the adaptation rule over a batch of tasks, on the fastest path that is exact."""
