"""Repair for classification: smooth over the links, and move tails as far as that is sound."""
