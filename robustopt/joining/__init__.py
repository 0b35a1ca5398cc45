"""Runs tasks of graphs together, by calling the model once on the union of all their graphs."""
