"""Measures what refinement does for node classification and link prediction."""
