"""Workarounds for torch. No other folder uses one of its private names."""
