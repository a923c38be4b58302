"""Starting MPI engines and running code on them. Only this package knows ipyparallel.

Each folder holds the code of one kind of process, and the files beside them are shared.

    notebook/   the user's kernel or script: `start`, `Cluster`, `%%px` and the stop button
    engine/     each rank
    local/      two helpers on the notebook's host: the controller, and a supervisor that cleans up
    remote/     a profile's job, which starts the engines on other nodes
"""

import sys
from importlib import import_module

import lazy_loader

# The names in __init__.pyi load on first use, so that no other process loads the notebook's code.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if "IPython" in sys.modules:
    import_module("collab.cluster.notebook.hints").install()
