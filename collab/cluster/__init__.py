"""Starting MPI engines and running code on them. Only this package knows ipyparallel."""

from collab.cluster.cluster import Cluster
from collab.cluster.entry import connect, start

__all__ = ["Cluster", "connect", "start"]
