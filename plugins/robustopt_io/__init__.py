"""Turns files and DataFrames into a `Graph` or `Vectors`, and back. It learns nothing."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
