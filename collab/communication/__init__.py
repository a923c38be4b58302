"""The `Communicator`: collectives on NumPy, CuPy and torch arrays, checked, logged and paced."""

from collab.communication.call.progress import Handle
from collab.communication.communicator import Communicator
from collab.communication.entry import from_torch, init_torch, world
from collab.communication.mesh import Mesh

__all__ = ["Communicator", "Handle", "Mesh", "from_torch", "init_torch", "world"]
