"""The `Communicator`: collectives on NumPy, CuPy and torch arrays, checked, logged and paced."""

from collab.communication.communicator import Communicator
from collab.communication.entry import from_torch, init_torch, world
from collab.communication.progress import Handle

__all__ = ["Communicator", "Handle", "from_torch", "init_torch", "world"]
