"""Predicting a step on a machine that you do not have. Nothing here needs a cluster or a GPU."""

import lazy_loader

# The names in __init__.pyi load on first use: only a dry run needs torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
