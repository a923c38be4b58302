"""The notebook's handle on its ranks."""

import atexit
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from IPython.core.getipython import get_ipython

from collab.cluster import shipping
from collab.cluster.engine import services
from collab.cluster.notebook import table
from collab.cluster.notebook.engines.base import Engines
from collab.cluster.notebook.engines.ipcluster import Ipcluster
from collab.cluster.notebook.requests import Listener, Request
from collab.cluster.shipping import Ref
from collab.communication import environment
from collab.communication.log import Event
from collab.errors import ClusterError, RankError

if TYPE_CHECKING:
    from collab.cluster.ipyparallel_private import Client
    from collab.results.trace import TraceResult

_current: "Cluster | None" = None


def current() -> "Cluster | None":
    return _current


class Cluster:
    """Engines that are the ranks of one MPI job. Made by `collab.start` or `collab.connect`."""

    size: int
    device: str

    def __init__(
        self,
        make: Callable[[], Engines],
        source: Path | Ipcluster | None,
        engines: Engines | None = None,
    ) -> None:
        self.listeners: list[Listener] = []  # called with (rank, item) for what ranks post
        self._make = make
        self._source = source  # the profile that was started, or the ipcluster connected to
        self._adopt(engines or make())

    def run(self, fn: Callable[..., Any] | Ref, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call `fn(comm, *args, **kwargs)` on every rank, and return the results in rank order."""
        if not (callable(fn) or isinstance(fn, Ref)):
            raise TypeError(f"run needs a function that takes comm, not {type(fn).__name__}")
        try:
            data, cells = shipping.pack((fn, args, kwargs))
        except Exception as error:
            raise TypeError(f"this cannot be sent to the ranks: {error}") from error
        paths = [path for path in sys.path if path and isinstance(path, str)]
        results = Request(
            self._engines,
            lambda: self.client.everyone().apply_async(services.call, data, cells, paths),
            self._tell_listeners,
        ).follow()
        try:
            return [shipping.unpack(*result) for result in results]
        except Exception as error:
            raise RankError(f"a result cannot be rebuilt in the notebook: {error!r}") from error

    def push(self, /, **names: Any) -> None:
        """Give every rank its own writable copy of these values."""
        self.run(services.assign, names)

    def pull(self, name: str) -> list[Any]:
        """Every rank's value of a variable, in rank order. GPU arrays arrive in host memory."""
        return self.run(services.fetch, _checked_name(name))

    def ref(self, name: str) -> Ref:
        """A handle to something defined in `%%px`, to pass wherever the thing itself would go."""
        self.run(services.require_defined, _checked_name(name))
        return Ref(name)

    def trace(self) -> "TraceResult":
        """The communication logs of all ranks, as one table."""
        from collab.results.trace.collect import from_logs

        logs = self.run(services.read_log)
        hosts = [info["host"] for info in self._ready_engines().ranks]
        return from_logs(logs, Event._fields, hosts, self.environment)

    @property
    def client(self) -> "Client":
        """The ipyparallel client."""
        return self._ready_engines().client

    @property
    def environment(self) -> dict[str, Any]:
        """The hardware, software and settings that a measurement on these ranks depends on."""
        return environment.of_ranks(self._ready_engines().ranks)

    def restart(self) -> None:
        """Replace the engines, whatever state they are in. Their variables are lost."""
        if _current is not None and _current is not self:
            raise ClusterError("another cluster has taken this one's place: use that, or stop it")
        if self._engines.stopped and isinstance(self._source, Ipcluster):
            self._adopt(self._make())  # they have run on since we left them
        if not self._engines.stopped and self._engines.renew():
            self._adopt(self._engines)
        else:
            self.stop()
            self._adopt(self._make())

    def stop(self) -> None:
        """End the engines, or only leave them if they were connected to. Twice is harmless."""
        global _current
        if _current is self:
            _current = None
        atexit.unregister(self.stop)
        self._engines.stop()

    def _adopt(self, engines: Engines) -> None:
        global _current
        _current, self._engines = self, engines
        self._magics: Any = None
        self.size, self.device = len(engines.ranks), engines.ranks[0]["device"]
        atexit.register(self.stop)
        self._register_magics()

    def _register_magics(self) -> None:
        from collab.cluster.notebook.magics import Magics  # ipyparallel loads once engines start

        if (shell := get_ipython()) is not None:
            self._magics = self._magics or Magics(shell, self._engines, self._tell_listeners)
            shell.register_magics(self._magics)

    def _tell_listeners(self, rank: int, item: Any) -> None:
        for listener in list(self.listeners):
            listener(rank, item)

    def _ready_engines(self) -> Engines:
        self._engines.require_ready()
        return self._engines

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __reduce__(self) -> Any:
        raise TypeError("the cluster object lives in the notebook; on the ranks, use comm")

    def _shown(self, draw: Callable[[str, list[tuple[str, ...]]], str]) -> str | None:
        if not self._engines.is_ready():
            return None
        about, engines = self.environment, self._engines
        return draw(table.headline(about, engines.origin), table.rows(engines.ranks, about))

    def __repr__(self) -> str:
        return self._shown(table.as_text) or f"<Cluster of {self.size} ranks: not running>"

    def _repr_html_(self) -> str | None:
        return self._shown(table.as_html)


def _checked_name(name: str) -> str:
    if not (isinstance(name, str) and all(part.isidentifier() for part in name.split("."))):
        raise TypeError(f"give the variable's name as a string, such as 'x', not {name!r:.60}")
    return name
