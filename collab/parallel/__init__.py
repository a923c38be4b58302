"""Splitting one model over ranks: tensor, pipeline, context and expert parallelism."""

import lazy_loader

# The names in __init__.pyi load on first use: the notebook plans a schedule without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
