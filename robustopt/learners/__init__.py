"""The learners that the adaptation rule runs on: a loop over tasks, or all of them stacked."""
