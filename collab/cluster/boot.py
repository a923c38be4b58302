"""Runs a controller's or an engine's `main`: python boot.py MODULE [ARGUMENTS].

It mends ipyparallel's start: slow imports, a needless pause, and a race for ports.
"""

import gc
import socket
import sys
import time
from importlib import import_module, metadata
from types import SimpleNamespace
from typing import Any

_placeholders: list[socket.socket] = []


def reserve_ports(count: int) -> list[int]:
    """Ports that the system gives to nobody else, and that ZeroMQ can still bind.

    ipyparallel frees the ports it has chosen, and another cluster may be given them meanwhile.
    """
    ports = []
    for _ in range(count):
        placeholder = socket.socket()
        placeholder.bind(("", 0))  # it never listens
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        _placeholders.append(placeholder)
        ports.append(placeholder.getsockname()[1])
    return ports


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
    vars(import_module("ipyparallel.util"))["select_random_ports"] = reserve_ports
    if module.__name__ == "ipyparallel.controller.app" and "--nodb" in sys.argv:
        # Its one pause follows the opening of its database, and all the engines wait for it.
        vars(module)["time"] = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    gc.freeze()
    gc.enable()
    module.main()


if __name__ == "__main__":
    main()
