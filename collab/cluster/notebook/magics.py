"""ipyparallel's `%%px` with all its flags, reporting through collab's outputs and errors."""

from functools import partial
from typing import Any

from ipyparallel.client.magics import NO_LAST_RESULT
from IPython.core.error import UsageError
from IPython.core.magic_arguments import parse_argstring

from collab.cluster.ipyparallel_private import MagicsByRank
from collab.cluster.notebook.engines.base import Engines
from collab.cluster.notebook.requests import Listener, Request


class Magics(MagicsByRank):
    stream_output = True
    progress_after_seconds = -1

    def __init__(self, shell: Any, engines: Engines, on_post: Listener) -> None:
        self._engines, self._on_post = engines, on_post
        self._last_request: Request | None = None
        view = engines.client.everyone()
        view.block = True
        super().__init__(shell, view)

    def cell_px(self, line: str = "", cell: str = "") -> Any:
        if not cell.lstrip("\n").startswith(("%%", " ", "\t")):
            cell = f"# %%px\n{cell}"  # so that line numbers are those of the notebook's editor
        return self.parallel_execute(cell, line)

    cell_px.__doc__ = MagicsByRank.cell_px.__doc__
    cell_px.parser = MagicsByRank.cell_px.parser  # type: ignore[attr-defined]

    def parallel_execute(self, cell: str, flags: str = "") -> Any:
        """Run code for `%%px`, `%px` or `%autopx`. A flag left out is as `%pxconfig` has set it."""
        args = parse_argstring(MagicsByRank.cell_px, flags)
        targets = self.engines_named(args.targets) if args.targets else self.view.targets
        block = _given_or(args.block, self.view.block)
        signal = str(args.signal_on_interrupt or self.signal_on_interrupt)
        run_here = partial(self._run_here, cell) if args.local else None
        if self.verbose:
            print(f"{'Parallel' if block else 'Async parallel'} execution on engine(s): {targets}")

        request = Request(
            self._engines,
            lambda: self.view.execute(cell, silent=False, targets=targets, block=False),
            self._on_post,
        )
        self._last_request, self.last_result = request, request.pending
        if args.save_name:
            self.shell.user_ns[args.save_name] = request.pending
        if not block:
            try:
                if run_here:
                    run_here()
            except KeyboardInterrupt:
                raise request.interrupt() from None
            return request.pending
        request.follow(
            live=_given_or(args.stream, self.stream_output),
            groupby=args.groupby or "type",
            progress_after=_given_or(args.progress_after_seconds, self.progress_after_seconds),
            interrupt_with=int(signal) if signal.isdigit() else signal,
            meanwhile=run_here,
        )
        return None

    def _run_here(self, cell: str) -> None:
        if isinstance(self.shell.run_cell(cell).error_in_exec, KeyboardInterrupt):
            raise KeyboardInterrupt

    def result(self, line: str = "") -> None:
        """Wait for the last `%%px --noblock` cell, and show its output."""
        args = parse_argstring(MagicsByRank.result, line)
        if self._last_request is None:
            raise UsageError(NO_LAST_RESULT)
        if args.save_name:
            self.shell.user_ns[args.save_name] = self.last_result
        else:
            self._last_request.follow(groupby=args.groupby or "type")


def _given_or(flag: Any, default: Any) -> Any:
    return default if flag is None else flag
