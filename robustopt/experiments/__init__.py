"""Whole experiments: from data and settings to a table of paired results."""
