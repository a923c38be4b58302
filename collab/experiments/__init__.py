"""Sweeps that run on the ranks and come home as a `Result`."""

import lazy_loader

# The names in __init__.pyi load on first use: engines import this package too.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
