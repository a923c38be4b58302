from .notebook.cluster import Cluster as Cluster
from .notebook.entry import connect as connect, start as start
