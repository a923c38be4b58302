"""The notebook's handle on its ranks."""

import atexit
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from IPython.core.getipython import get_ipython

from collab.cluster import services, shipping, table
from collab.cluster.engines import Engines
from collab.cluster.interrupts import deferred_interrupts
from collab.cluster.ipcluster import Ipcluster
from collab.cluster.requests import RESTART_HINT, Listener, Request
from collab.cluster.shipping import Ref
from collab.communication import environment
from collab.communication.log import Event
from collab.errors import ClusterError, ClusterLost, RankError

if TYPE_CHECKING:
    from collab.cluster.client import Client
    from collab.cluster.magics import Magics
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
        self._engines: Engines | None = None
        self._interrupted: Request | None = None
        self._magics: Magics | None = None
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
        request = self._submit(
            lambda: self.client.everyone().apply_async(services.call, data, cells, paths)
        )
        results = self._follow(request)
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
        self.run(services.require, _checked_name(name))
        return Ref(name)

    def trace(self) -> "TraceResult":
        """The communication logs of all ranks, as one table."""
        from collab.results.trace.collect import from_logs

        logs = self.run(services.read_log)
        hosts = [who["host"] for who in self._live_engines().ranks]
        return from_logs(logs, Event._fields, hosts, self.environment)

    @property
    def client(self) -> "Client":
        """The ipyparallel client."""
        return self._live_engines().client

    @property
    def environment(self) -> dict[str, Any]:
        """The hardware, software and settings that a measurement on these ranks depends on."""
        return environment.of_ranks(self._live_engines().ranks)

    def restart(self) -> None:
        """Replace the engines, whatever state they are in. Their variables are lost."""
        if _current is not None and _current is not self:
            raise ClusterError("another cluster has taken this one's place: use that, or stop it")
        if self._engines is None and isinstance(self._source, Ipcluster):
            self._adopt(self._make())  # they have run on since we left them
        if self._engines is not None and self._engines.renew():
            self._adopt(self._engines)
        else:
            self.stop()
            self._adopt(self._make())

    def _adopt(self, engines: Engines) -> None:
        global _current
        self._engines, self._interrupted, self._magics = engines, None, None
        self.size, self.device = len(engines.ranks), engines.ranks[0]["device"]
        _current = self
        atexit.register(self.stop)
        self._activate()

    def stop(self) -> None:
        """End the engines, or only leave them if they were connected to. Twice is harmless."""
        global _current
        engines, self._engines, self._interrupted = self._engines, None, None
        if _current is self:
            _current = None
        atexit.unregister(self.stop)
        if engines is not None:
            engines.stop()

    def _activate(self) -> None:
        from collab.cluster.magics import Magics

        if (shell := get_ipython()) is not None:
            self._magics = self._magics or Magics(shell, self)
            shell.register_magics(self._magics)

    def _trouble(self) -> ClusterError | None:
        if self._engines is None:
            return ClusterError(
                "the cluster has been stopped, as a lesson's last cell does: collab.start() starts "
                "another, and the cells after it bring back the variables"
            )
        if death := self._engines.death():
            return ClusterLost(f"{death}\n\n{RESTART_HINT}")
        if self._interrupted and (stuck := self._interrupted.stuck()):
            return ClusterLost(stuck)
        return None

    def _live_engines(self) -> Engines:
        if trouble := self._trouble():
            raise trouble
        assert self._engines is not None
        return self._engines

    def _submit(self, send: Callable[[], Any]) -> Request:
        engines = self._live_engines()
        with deferred_interrupts() as caught:  # a cell must reach all its ranks or none
            request = Request(engines, send())
        if caught:
            self._interrupted = request
            raise request.interrupt()
        return request

    def _follow(self, request: Request, **options: Any) -> list[Any]:
        try:
            return request.follow(self.listeners, **options)
        finally:
            self._interrupted = request if request.running() else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __reduce__(self) -> Any:
        raise TypeError("the cluster object lives in the notebook; on the ranks, use comm")

    def _shown(self, draw: Callable[[str, list[tuple[str, ...]]], str]) -> str | None:
        if self._engines is None or self._trouble() is not None:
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
