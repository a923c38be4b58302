"""Runs a module's `main` with less work in its imports: python boot.py MODULE [ARGUMENTS]."""

import gc
import sys
from importlib import import_module, metadata
from typing import Any


def main() -> None:
    find, importing = metadata.entry_points, True

    def entry_points(**query: Any) -> Any:
        # On import, ipyparallel reads every installed package four times to write a help text.
        if importing and query.get("group", "").startswith("ipyparallel."):
            return metadata.EntryPoints()
        return find(**query)

    gc.disable()  # collecting would find nothing
    metadata.entry_points = entry_points
    module = import_module(sys.argv.pop(1))
    metadata.entry_points, importing = find, False
    gc.freeze()
    gc.enable()
    module.main()


if __name__ == "__main__":
    main()
