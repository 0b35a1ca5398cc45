"""A reader for each thing that a file may hold."""
