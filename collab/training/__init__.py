"""Communication inside the training step: buckets, ZeRO, graph nodes and optimizers."""

import lazy_loader

# The names in __init__.pyi load on first use: torch's compiler takes seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
