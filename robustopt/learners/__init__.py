"""The learners that the adaptation rule runs on: loop, stacked and span."""
