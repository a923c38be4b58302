"""What the notebook shows of a sweep: its bar, and that it was stopped."""

from typing import Any

from IPython.display import display

from collab.experiments.live.figure import after_cell, notebook

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def halt_queued_cells() -> None:
    """Let the running cell finish, but as an interrupted one, so that Run All goes no further."""
    if (shell := notebook()) is None:
        return

    def at_end(outcome: Any) -> None:
        if outcome is not None and outcome.success:
            words = "the sweep was stopped, so any cells queued after this one have not run."
            error: Any = KeyboardInterrupt(words)
            error._render_traceback_ = lambda: [f"KeyboardInterrupt: {words}"]
            shell.showtraceback((KeyboardInterrupt, error, None))
            outcome.error_in_exec = error

    after_cell(at_end)


def progress_bar(total: int, title: str, shown: bool | None) -> Any:
    """A tqdm bar that needs no widgets, and leaves nothing behind in a saved notebook.

    With `shown=None` it shows in a notebook or a terminal, and not in a log.
    """
    from tqdm import tqdm

    options: dict[str, Any] = {"disable": None if shown is None else not shown}
    if notebook() and shown is not False:
        options = {"file": _OneOutput(), "ncols": 80, "ascii": False, "leave": False}
    return tqdm(total=total, desc=title, bar_format=_FORMAT, smoothing=0, miniters=0, **options)


class _OneOutput:
    def __init__(self) -> None:
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        self._handle.update({"text/plain": text.strip()}, raw=True)

    def flush(self) -> None:
        pass
