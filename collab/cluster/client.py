"""ipyparallel's client, with every request marked as one cell on a known set of ranks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ipyparallel

from collab.cluster import services

_REQUESTS = ("execute_request", "apply_request")
_HISTORY = 1000


class Client(ipyparallel.Client):
    def __init__(self, connection: dict[str, Any], timeout: float = 60) -> None:
        self.rank_of: dict[int, int] = {}  # by engine id, which need not be the rank
        self.cell = 0
        self._stamp: dict[str, Any] | None = None
        self._needs_rebuild = False
        super().__init__(connection, timeout=timeout)

    def activate(self, targets: Any = "all", suffix: str = "") -> Any:
        # ipyparallel calls this on connecting; the cluster registers its magics when it is ready.
        return super().activate(targets, suffix) if self.rank_of else None

    def direct_view(self, targets: Any = "all", **kwargs: Any) -> "View":
        targets = super().direct_view(targets).targets
        return View(client=self, socket=self._mux_stream, targets=targets, **kwargs)

    def everyone(self) -> "View":
        return self.direct_view(sorted(self.rank_of, key=self.rank_of.__getitem__))

    @contextmanager
    def one_cell(self, targets: Any) -> Iterator[None]:
        if self._needs_rebuild:
            self._needs_rebuild = False
            self.everyone().apply_async(services.rebuild)  # engines take requests in order
        del self.history[:-_HISTORY]
        engines = self._build_targets(targets)[1]
        if self.rank_of.keys() >= set(engines):
            # The clock keeps the numbers rising for engines that outlive this client.
            self.cell = max(self.cell + 1, time.time_ns() // 1000)
            self._stamp = {"cell": self.cell, "ranks": [self.rank_of[each] for each in engines]}
        try:
            yield
        finally:
            self._stamp = None

    def interrupt(self, cell: int, engine: int) -> Any:
        """A future of the engine's reply, which says where it was."""
        ident = self._build_targets(engine)[0][0]
        return self._send(
            self._control_stream, "collab_interrupt_request", {"cell": cell}, ident=ident
        )

    def ask_hub(self) -> Any:
        """A future of the controller's list of engines, which also shows that it is alive."""
        return self._send(self._query_stream, "connection_request")

    def catch_up(self, answer: Any) -> None:
        """An engine that registers while a client connects is announced before it can hear."""
        self._io_loop.add_callback(self._update_engines, answer.result()["content"]["engines"])

    def dismiss_engines(self) -> None:
        """Have the controller forget its engines, so that new ones get their ranks as ids."""
        for engine in self.ids:
            self._send(self._query_stream, "unregistration_request", {"id": engine})
        deadline = time.monotonic() + 10
        while self.ids and time.monotonic() < deadline:
            time.sleep(0.01)
        self.rank_of, self._needs_rebuild = {}, False

    def _send(self, socket: Any, msg_type: str, content: Any = None, **kwargs: Any) -> Any:
        if msg_type in _REQUESTS and self._stamp is not None:
            kwargs["metadata"] = {**(kwargs.get("metadata") or {}), "collab": self._stamp}
            # Otherwise only the engines that failed would drop the cells queued behind.
            content = {**(content or {}), "stop_on_error": False}
        return super()._send(socket, msg_type, content, **kwargs)

    def _extract_metadata(self, msg: dict[str, Any]) -> Any:
        self._needs_rebuild |= bool(msg["metadata"].get("collab_broken"))
        return super()._extract_metadata(msg)


class View(ipyparallel.DirectView):
    def execute(
        self, code: str, silent: bool = True, targets: Any = None, *args: Any, **kw: Any
    ) -> Any:
        del self.history[:-_HISTORY]
        with self.client.one_cell(self.targets if targets is None else targets):
            return super().execute(code, silent, targets, *args, **kw)

    def _really_apply(self, *args: Any, targets: Any = None, **kwargs: Any) -> Any:
        with self.client.one_cell(self.targets if targets is None else targets):
            return super()._really_apply(*args, targets=targets, **kwargs)
