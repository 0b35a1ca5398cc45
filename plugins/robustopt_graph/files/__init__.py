"""Graphs, labels and features in the files that users have."""
