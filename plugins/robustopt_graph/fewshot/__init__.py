"""Labels the nodes of a graph from a few examples."""
