"""Runs in each engine: tells the communicator where cells begin and end, and takes interrupts."""

import os
import signal
import sys
import threading
import traceback
from functools import wraps
from typing import Any

from collab.cluster import reports
from collab.communication import places
from collab.communication.interrupts import shield
from collab.communication.job import job


class Hook:
    def __init__(self, kernel: Any) -> None:
        self._kernel, self._shell, self._job = kernel, kernel.shell, job()
        self._running: int | None = None
        self._interrupted_up_to = 0
        self._lock = threading.Lock()
        self._shown: list[BaseException] = []

        # The notebook shows one traceback for all ranks, so IPython's own are only collected.
        self._shell.showtraceback = self._shell.showsyntaxerror = self._collect
        self._shell.showindentationerror = self._collect
        self._shell.show_usage_error = self._shown.append
        self._wrap_requests()
        kernel.control_handlers["collab_interrupt_request"] = self._on_interrupt
        kernel.control_handlers["signal_request"] = self._on_signal
        self._shell.user_ns["comm"] = self._job.world

    def _collect(self, *args: Any, **kwargs: Any) -> None:
        if (error := sys.exception()) is not None:
            self._shown.append(error)

    def _wrap_requests(self) -> None:
        kernel = self._kernel
        do_execute, do_apply, finish = kernel.do_execute, kernel.do_apply, kernel.finish_metadata

        @wraps(do_execute)
        async def execute(*args: Any, **kwargs: Any) -> dict[str, Any]:
            stamp, reply = self._begin(), {"status": "error"}
            try:
                try:
                    self._unshield()
                    reply = await do_execute(*args, **kwargs)
                finally:
                    shield.depth = 1
            except KeyboardInterrupt as error:
                self._shown.append(error)
            return self._end(stamp, reply, "execute")

        def apply(*args: Any) -> tuple[dict[str, Any], list[Any]]:
            stamp, reply, buffers = self._begin(), {"status": "error"}, []
            try:
                try:
                    self._unshield()
                    reply, buffers = do_apply(*args)
                finally:
                    shield.depth = 1
            except KeyboardInterrupt as error:
                self._shown.append(error)
            return self._end(stamp, reply, "apply"), buffers

        def finish_metadata(*args: Any) -> dict[str, Any]:
            return {**finish(*args), "collab_broken": self._job.family.broken}

        kernel.do_execute, kernel.do_apply, kernel.finish_metadata = execute, apply, finish_metadata

    def _begin(self) -> dict[str, Any] | None:
        shield.install()  # ipykernel puts its own handler back around every request
        self._shown.clear()
        self._shell.user_ns.setdefault("comm", self._job.world)
        stamp: dict[str, Any] | None = self._kernel.get_parent("shell")["metadata"].get("collab")
        if stamp is not None:
            self._job.begin_cell(stamp["cell"], stamp["ranks"])
            with self._lock:
                self._running = stamp["cell"]
                shield.pending |= stamp["cell"] <= self._interrupted_up_to
        return stamp

    def _unshield(self) -> None:
        shield.depth = 0
        if shield.pending:
            shield.pending = False
            raise KeyboardInterrupt

    def _end(
        self, stamp: dict[str, Any] | None, reply: dict[str, Any], method: str
    ) -> dict[str, Any]:
        error: BaseException | None = None
        if reply["status"] != "ok":
            if len(self._shown) > 1 and isinstance(self._shown[-1], KeyboardInterrupt):
                self._shown.pop()  # a late interrupt adds nothing to a cell that has failed already
            error = self._shown.pop() if self._shown else RuntimeError(reply.get("evalue"))
        while self._shown:  # such as a failing __repr__
            traceback.print_exception(self._shown.pop(0))
        if stamp is not None:
            error = self._job.end_cell(error, "cell" if method == "execute" else "function")
        with self._lock:
            self._running = None
        if error is None:
            return reply
        report = reports.describe(error, self._job.rank, self._shell.user_ns)
        return {
            **reply,
            "status": "error",
            "ename": report["kind"],
            "evalue": report["message"],
            "traceback": report["traceback"].splitlines(),
            "engine_info": {**self._kernel.get_engine_info(method), "collab": report},
        }

    def _on_interrupt(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """On the control thread. It stops its cell and earlier ones, never a later one."""
        cell, place = parent["content"]["cell"], None
        deaf = shield.unanswered
        with self._lock:
            self._interrupted_up_to = cell
            if self._running is not None and self._running <= cell:
                # Walking the stack of a thread that is running can crash Python 3.11.
                place = _main_threads_place() if deaf else None
                shield.request()
        self._reply(stream, ident, parent, place=place, deaf=deaf)

    def _on_signal(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        name = parent["content"]["sig"]
        number = getattr(signal, name) if isinstance(name, str) else name
        self._reply(stream, ident, parent)
        if number == signal.SIGINT:
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        else:
            os.kill(os.getpid(), number)

    def _reply(self, stream: Any, ident: Any, parent: dict[str, Any], **content: Any) -> None:
        kind = parent["header"]["msg_type"].replace("_request", "_reply")
        self._kernel.session.send(stream, kind, {"status": "ok", **content}, parent, ident)


def _main_threads_place() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return places.innermost_of_user(traceback.walk_stack(frame))
