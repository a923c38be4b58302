from . import (
    algorithms as algorithms,
    cluster as cluster,
    communication as communication,
    compression as compression,
    costs as costs,
    errors as errors,
    exercises as exercises,
    experiments as experiments,
    parallel as parallel,
    results as results,
    simulation as simulation,
    training as training,
)
from .cluster import Cluster as Cluster, connect as connect, start as start
from .communication import (
    Communicator as Communicator,
    from_torch as from_torch,
    init_torch as init_torch,
    world as world,
)
from .errors import (
    ClusterError as ClusterError,
    CollectiveError as CollectiveError,
    CollectiveTimeout as CollectiveTimeout,
    DeadlockError as DeadlockError,
    MismatchError as MismatchError,
    PeerError as PeerError,
    RankError as RankError,
)
from .results import Result as Result, load as load, read_log as read_log
from .source import show_source as show_source

__version__: str
