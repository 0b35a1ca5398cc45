"""Measures graph models beside the training-free baseline."""
