"""meta-tail2vec as Liu et al. (2020) present it."""
