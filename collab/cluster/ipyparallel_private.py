"""Every patch of ipyparallel, and every use of its private names.

Check this file against a new release before raising the cap in pyproject.toml.
"""

import atexit
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module, metadata
from types import SimpleNamespace
from typing import Any


def _import_quickly() -> None:
    """On import, ipyparallel reads every installed package four times to write a help text."""
    find, importing = metadata.entry_points, True

    def entry_points(**query: Any) -> Any:  # ipyparallel's modules keep a reference to this
        if importing and query.get("group", "").startswith("ipyparallel."):
            return metadata.EntryPoints()
        return find(**query)

    metadata.entry_points = entry_points
    try:
        import_module("ipyparallel")
    finally:
        metadata.entry_points, importing = find, False


_import_quickly()

import ipyparallel  # noqa: E402
from ipyparallel.client.magics import ParallelMagics  # noqa: E402
from IPython.core.error import UsageError  # noqa: E402

_HISTORY = 1000


def patch(owner: Any, name: str, value: Any) -> None:
    """Replace an attribute until this process exits."""
    atexit.register(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


# In the controller


def patch_controller(choose_ports: Callable[[int], list[int]]) -> None:
    patch(import_module("ipyparallel.util"), "select_random_ports", choose_ports)
    if "--nodb" in sys.argv:
        # Its one pause follows the opening of its database, and all the engines wait for it.
        no_sleep = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
        patch(import_module("ipyparallel.controller.app"), "time", no_sleep)


# In an engine


def patch_kernel(
    kernel: Any,
    execute: Callable[..., Any],
    apply: Callable[..., Any],
    needs_rebuild: Callable[[], bool],
    control_handlers: dict[str, Callable[..., None]],
) -> None:
    """Send cells through `execute` and function calls through `apply`.

    Each gets the method that it replaces as its first argument.
    """
    finish_metadata = kernel.finish_metadata

    def finish(*args: Any) -> dict[str, Any]:
        return {**finish_metadata(*args), "collab_broken": needs_rebuild()}

    patch(kernel, "do_execute", partial(execute, kernel.do_execute))
    patch(kernel, "do_apply", partial(apply, kernel.do_apply))
    patch(kernel, "finish_metadata", finish)
    patch(kernel, "control_handlers", kernel.control_handlers | control_handlers)


# In the notebook


class Client(ipyparallel.Client):
    """Marks every request with a cell's number and its ranks, and keeps its output in order.

    When a rank replies that its transports are broken, all run `rebuild` before the next cell.
    """

    def __init__(
        self, connection: dict[str, Any], rebuild: Callable[[], None], timeout: float = 60
    ) -> None:
        self.rank_of: dict[int, int] = {}  # by engine id, which need not be the rank
        self.cell = 0
        self._cell_metadata: dict[str, Any] | None = None
        self._rebuild, self._needs_rebuild = rebuild, False
        super().__init__(connection, timeout=timeout)

    def activate(self, targets: Any = "all", suffix: str = "") -> Any:
        # ipyparallel calls this on connecting; the cluster registers its magics when it is ready.
        return super().activate(targets, suffix) if self.rank_of else None

    def direct_view(self, targets: Any = "all", **kwargs: Any) -> "View":
        targets = super().direct_view(targets).targets
        return View(client=self, socket=self._mux_stream, targets=targets, **kwargs)

    def everyone(self) -> "View":
        """A view of all the engines, in rank order."""
        return self.direct_view(sorted(self.rank_of, key=self.rank_of.__getitem__))

    @contextmanager
    def one_cell(self, targets: Any) -> Iterator[None]:
        """The requests sent in this block are one cell, on these engines."""
        if self._needs_rebuild:
            self._needs_rebuild = False
            self.everyone().apply_async(self._rebuild)  # engines take requests in order
        del self.history[:-_HISTORY]
        ranks = [self.rank_of.get(engine) for engine in self._build_targets(targets)[1]]
        if None not in ranks:
            # The clock keeps the numbers rising for engines that outlive this client.
            self.cell = max(self.cell + 1, time.time_ns() // 1000)
            self._cell_metadata = {"cell": self.cell, "ranks": ranks}
        try:
            yield
        finally:
            self._cell_metadata = None

    def interrupt(self, cell: int, engine: int, step: str) -> Any:
        """A future of the engine's reply. notebook/stopping.py describes the steps."""
        ident, content = self._build_targets(engine)[0][0], {"cell": cell, "step": step}
        return self._send(self._control_stream, "collab_interrupt_request", content, ident=ident)

    def ping(self) -> Any:
        """A future of the controller's answer, which lists its engines."""
        return self._send(self._query_stream, "connection_request")

    def add_missed_engines(self, ping: Any) -> None:
        """A client misses the news of an engine that registers while it is connecting."""
        self._io_loop.add_callback(self._update_engines, ping.result()["content"]["engines"])

    def unregister_engines(self) -> None:
        """Have the controller forget its engines, so that new ones get their ranks as ids."""
        for engine in self.ids:
            self._send(self._query_stream, "unregistration_request", {"id": engine})
        deadline = time.monotonic() + 10
        while self.ids and time.monotonic() < deadline:
            time.sleep(0.01)
        self.rank_of, self._needs_rebuild = {}, False

    @staticmethod
    def futures_of(pending: Any) -> dict[int, Any]:
        """Each engine's future in an AsyncResult. It has `output_messages` and `published`."""
        ids = [pending._targets] if isinstance(pending._targets, int) else pending._targets
        return dict(zip(ids, pending._children, strict=True))

    def _send(self, socket: Any, msg_type: str, content: Any = None, **kwargs: Any) -> Any:
        if msg_type in ("execute_request", "apply_request"):
            kwargs["message_future_hook"] = partial(_keep_output, kwargs.get("message_future_hook"))
            if self._cell_metadata is not None:
                kwargs["metadata"] = (kwargs.get("metadata") or {}) | {
                    "collab": self._cell_metadata
                }
                # Otherwise only the engines that failed would drop the cells queued behind.
                content = {**(content or {}), "stop_on_error": False}
        return super()._send(socket, msg_type, content, **kwargs)

    def _extract_metadata(self, msg: dict[str, Any]) -> Any:
        self._needs_rebuild |= bool(msg["metadata"].get("collab_broken"))
        return super()._extract_metadata(msg)


def _keep_output(other_hook: Any, future: Any) -> None:
    """ipyparallel sorts a request's output by kind, and drops `clear_output` and updates."""
    future.output_messages = messages = []
    future.published = future.output.metadata["data"]

    def keep(message: dict[str, Any]) -> None:
        messages.append((message["header"]["msg_type"], message["content"]))

    future.iopub_callbacks.append(keep)
    if other_hook is not None:
        other_hook(future)


class View(ipyparallel.DirectView):
    """Sends each piece of code or function call as one cell."""

    def execute(
        self, code: str, silent: bool = True, targets: Any = None, *args: Any, **kw: Any
    ) -> Any:
        del self.history[:-_HISTORY]
        with self.client.one_cell(self.targets if targets is None else targets):
            return super().execute(code, silent, targets, *args, **kw)

    def _really_apply(self, *args: Any, targets: Any = None, **kwargs: Any) -> Any:
        with self.client.one_cell(self.targets if targets is None else targets):
            return super()._really_apply(*args, targets=targets, **kwargs)


class MagicsByRank(ParallelMagics):
    """ipyparallel's magics, with `--targets` naming ranks instead of engine ids."""

    def engines_named(self, text: str) -> Any:
        engines = self.view.client.everyone().targets
        if "all" in text:
            return engines
        chosen = eval(f"ranks[{text}]" if ":" in text else text, {"ranks": range(len(engines))})
        try:
            return engines[chosen] if isinstance(chosen, int) else [engines[r] for r in chosen]
        except (IndexError, TypeError):
            raise UsageError(f"--targets {text}: the ranks are 0 to {len(engines) - 1}") from None

    _eval_target_str = engines_named
