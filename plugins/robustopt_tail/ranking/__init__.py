"""Repair for link prediction: turn tails towards their likely links."""
