"""Reads and writes the users' files. The names here serve plugins that have files of their own."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
