"""Better embeddings for nodes with few links: meta-tail2vec, a default refiner and baselines."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
