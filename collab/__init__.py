"""See and change how distributed training communicates, from a notebook, on real ranks."""

import sys
from importlib import import_module
from pkgutil import iter_modules

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi load on first use: the notebook never loads MPI, nor an engine pandas.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = sorted(set(_names) - {module.name for module in iter_modules(__path__)})

if "ipykernel" in sys.modules:  # so that `%%px` before `start` gets a hint
    import_module("collab.cluster")
