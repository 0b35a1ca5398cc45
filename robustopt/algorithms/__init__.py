"""Meta-learners, and the description of their inner update that lets the engine batch them."""
