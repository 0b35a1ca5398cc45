"""Lets robustopt wrap learn2learn's meta-learners, and batch those that it can."""
