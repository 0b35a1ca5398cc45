"""The backbones: each turns a graph into inputs, and builds a model for them."""
