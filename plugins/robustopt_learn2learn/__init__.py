"""Lets robustopt wrap learn2learn's meta-learners and tasksets, and batch those that it can."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
