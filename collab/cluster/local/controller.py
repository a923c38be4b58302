"""Runs ipyparallel's controller, which relays messages between the notebook and the engines."""

import gc
import socket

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


if __name__ == "__main__":
    gc.disable()  # collecting during the imports would only slow the start
    from collab.cluster.ipyparallel_private import patch_controller

    patch_controller(reserve_ports)
    from ipyparallel.controller.app import main

    gc.freeze()
    gc.enable()
    main()
