"""Wraps every request that an engine runs.

It tells the communicator where cells begin and end, collects errors for the notebook, and
carries out the steps of the stop button that notebook/stopping.py describes.
"""

import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from collab.cluster.engine import reports
from collab.cluster.ipyparallel_private import patch, patch_kernel
from collab.communication import source_lines
from collab.communication.interrupts import shield
from collab.communication.mpi_world import mpi_world

Reply = dict[str, Any]
# The seconds that an interrupted rank is given to reach its next call, if it makes any, and then
# to take the signal.
_TIME_TO_REACH_A_CALL = 2.0
_TIME_TO_RESPOND = 1.5


class Hook:
    def __init__(self, kernel: Any) -> None:
        self._kernel, self._shell, self._world = kernel, kernel.shell, mpi_world()
        self._running: int | None = None  # a cell's number, as are the next two
        self._interrupted_up_to = 0
        self._expected_in: int | None = None
        self._respond_by = 0.0
        self._lock = threading.Lock()
        self._errors: list[BaseException] = []

        # The notebook shows one traceback for all ranks, so IPython's own are only collected.
        for name in ("showtraceback", "showsyntaxerror", "showindentationerror"):
            patch(self._shell, name, self._collect)
        patch(self._shell, "show_usage_error", self._errors.append)
        # IPython and ipyparallel would let the cell succeed, and end the engine after it.
        patch(self._shell, "ask_exit", _refuse_exit)
        warnings.filterwarnings("ignore", "To exit: use 'exit'")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        patch(self._shell.displayhook, "cache_size", 0)  # `Out` would keep each cell's last array
        patch(sys, "unraisablehook", partial(self._on_unraisable, sys.unraisablehook))
        handlers = {
            "collab_interrupt_request": self._on_interrupt,
            "signal_request": self._on_signal,
        }
        patch_kernel(
            kernel, self._execute, self._apply, lambda: self._world.shared.broken, handlers
        )
        self._shell.user_ns["comm"] = self._world.world

    def _collect(self, *args: Any, **kwargs: Any) -> None:
        if (error := sys.exception()) is not None:
            self._errors.append(error)

    # These two cannot share a context manager: an interrupt could land in its own code.
    async def _execute(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Reply:
        cell, reply = self._begin(), {"status": "error"}
        try:
            try:
                self._unshield()
                reply = await run(*args, **kwargs)
            finally:
                shield.depth = 1
        except KeyboardInterrupt as error:
            self._errors.append(error)
        return self._end(cell, reply, "execute")

    def _apply(self, run: Callable[..., Any], *args: Any) -> tuple[Reply, list[Any]]:
        cell, reply, buffers = self._begin(), {"status": "error"}, []
        try:
            try:
                self._unshield()
                reply, buffers = run(*args)
            finally:
                shield.depth = 1
        except KeyboardInterrupt as error:
            self._errors.append(error)
        return self._end(cell, reply, "apply"), buffers

    def _begin(self) -> int | None:
        """Returns the cell's number. A request from a plain ipyparallel client has none."""
        shield.install()  # ipykernel puts its own handler back around every request
        self._errors.clear()
        self._shell.user_ns.setdefault("comm", self._world.world)
        if (request := self._kernel.get_parent("shell")["metadata"].get("collab")) is None:
            return None
        cell: int = request["cell"]
        self._world.begin_cell(cell, request["ranks"])
        with self._lock:
            self._running = cell
            shield.pending |= cell <= self._interrupted_up_to
        return cell

    def _unshield(self) -> None:
        shield.depth = 0
        if shield.pending:
            shield.pending = False
            raise KeyboardInterrupt

    def _end(self, cell: int | None, reply: Reply, method: str) -> Reply:
        error: BaseException | None = None
        if reply["status"] != "ok":
            if len(self._errors) > 1 and isinstance(self._errors[-1], KeyboardInterrupt):
                self._errors.pop()  # a late interrupt adds nothing to a cell that has failed
            error = self._errors.pop() if self._errors else RuntimeError(reply.get("evalue"))
        while self._errors:  # such as a failing __repr__
            traceback.print_exception(self._errors.pop(0))
        if cell is not None:
            error = self._world.end_cell(error, "cell" if method == "execute" else "function")
        with self._lock:
            self._running = None
        self._forget_cell()
        if error is None:
            return reply
        report = reports.describe(error, self._world.rank, self._shell.user_ns)
        return {
            **reply,
            "status": "error",
            "ename": report["kind"],
            "evalue": report["message"],
            "traceback": report["traceback"].splitlines(),
            "engine_info": {**self._kernel.get_engine_info(method), "collab": report},
        }

    def _forget_cell(self) -> None:
        """Drop IPython's references to a cell's value, output and traceback."""
        self._shell.last_execution_result = self._shell.InteractiveTB.tb = None
        getattr(self._shell.history_manager, "outputs", {}).clear()

    def _on_interrupt(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """Runs on the control thread. A step concerns its cell and earlier ones, no later one."""
        cell, step = parent["content"]["cell"], parent["content"]["step"]
        place, unresponsive = None, False
        with self._lock:
            if step in ("stop", "force"):
                self._interrupted_up_to = cell
            if step == "expect":
                self._expected_in = shield.stopped_at = None
            if self._running is not None and self._running <= cell:
                if step != "report":
                    self._take_step(step)
                elif unresponsive := shield.unanswered and time.monotonic() > self._respond_by:
                    # Only now: walking the stack of a thread that is running can crash Python 3.11.
                    place = _main_threads_line()
        answer = {"place": place, "unresponsive": unresponsive, "stopped_at": shield.stopped_at}
        self._reply(stream, ident, parent, **answer)

    def _take_step(self, step: str) -> None:
        if step == "force" or self._expected_in != self._running:  # it may have only just begun
            self._expected_in = self._running
            shield.expect()
        if step == "stop":
            shield.stop_at_next_call()
            self._later(_TIME_TO_REACH_A_CALL if shield.calls else 0, shield.insist)
        elif step == "force":
            self._later(0, shield.insist)

    def _later(self, seconds: float, interrupt: Callable[[], None]) -> None:
        cell = self._running

        def if_still_running() -> None:
            with self._lock:
                if cell is not None and self._running == cell:
                    self._respond_by = time.monotonic() + _TIME_TO_RESPOND
                    interrupt()

        timer = threading.Timer(seconds, if_still_running)
        timer.daemon = True  # any other thread would put off the search for deadlocks
        timer.start()

    def _on_unraisable(self, usual_hook: Callable[[Any], None], unraisable: Any) -> None:
        """Python drops an interrupt that lands in a finaliser, so that one is sent again."""
        if unraisable.exc_type is KeyboardInterrupt:
            self._later(0.05, shield.request)
        else:
            usual_hook(unraisable)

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


def _refuse_exit() -> NoReturn:
    raise SystemExit("exit() on a rank only ends the cell; cluster.stop() ends the engines")


def _main_threads_line() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return source_lines.innermost_of_user(traceback.walk_stack(frame))
