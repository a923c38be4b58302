"""ipyparallel's `%%px` with all its flags, reporting through collab's outputs and errors."""

from typing import TYPE_CHECKING, Any

from ipyparallel.client.magics import NO_LAST_RESULT, ParallelMagics
from IPython.core import magic_arguments
from IPython.core.error import UsageError

from collab.cluster.requests import Request

if TYPE_CHECKING:
    from collab.cluster.cluster import Cluster


class Magics(ParallelMagics):
    stream_output = True
    progress_after_seconds = -1

    def __init__(self, shell: Any, cluster: "Cluster") -> None:
        self._cluster = cluster
        self._last_request: Request | None = None
        view = cluster.client.everyone()
        view.block = True
        super().__init__(shell, view)

    def cell_px(self, line: str = "", cell: str = "") -> Any:
        if not cell.lstrip("\n").startswith(("%%", " ", "\t")):
            cell = f"# %%px\n{cell}"  # so that line numbers are those of the notebook's editor
        return super().cell_px(line, cell)

    cell_px.__doc__ = ParallelMagics.cell_px.__doc__
    cell_px.parser = ParallelMagics.cell_px.parser  # type: ignore[attr-defined]

    def _eval_target_str(self, text: str) -> Any:
        """`--targets` names ranks, which are engine ids only in a cluster's first set."""
        engines = self.view.client.everyone().targets
        if "all" in text:
            return engines
        chosen = eval(f"ranks[{text}]" if ":" in text else text, {"ranks": range(len(engines))})
        try:
            return engines[chosen] if isinstance(chosen, int) else [engines[r] for r in chosen]
        except (IndexError, TypeError):
            raise UsageError(f"--targets {text}: the ranks are 0 to {len(engines) - 1}") from None

    def parallel_execute(
        self,
        cell: str,
        block: bool | None = None,
        groupby: str | None = "type",
        save_name: str | None = None,
        stream_output: bool | None = None,
        progress_after: float | None = None,
        signal_on_interrupt: int | str | None = None,
    ) -> Any:
        block = self.view.block if block is None else block
        if self.verbose:
            mode = "Parallel" if block else "Async parallel"
            print(f"{mode} execution on engine(s): {self.view.targets}")
        request = self._cluster._submit(lambda: self.view.execute(cell, silent=False, block=False))
        self._last_request, self.last_result = request, request.pending
        if save_name:
            self.shell.user_ns[save_name] = request.pending
        if not block:
            return request.pending
        self._cluster._follow(
            request,
            live=self.stream_output if stream_output is None else stream_output,
            groupby=groupby or "type",
            progress_after=self.progress_after_seconds
            if progress_after is None
            else progress_after,
            interrupt_with=(
                self.signal_on_interrupt if signal_on_interrupt is None else signal_on_interrupt
            ),
        )
        return None

    def result(self, line: str = "") -> None:
        """Wait for the last `%%px --noblock` cell, and show its output."""
        args = magic_arguments.parse_argstring(ParallelMagics.result, line)
        if self._last_request is None:
            raise UsageError(NO_LAST_RESULT)
        if args.save_name:
            self.shell.user_ns[args.save_name] = self.last_result
        else:
            self._cluster._follow(self._last_request, groupby=args.groupby or "type")
