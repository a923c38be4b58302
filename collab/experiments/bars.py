"""A progress bar that needs no widgets and leaves nothing behind in a saved notebook."""

from typing import Any

from IPython.display import display

from collab.experiments.live import notebook

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def progress_bar(total: int, title: str, shown: bool | None) -> Any:
    """A tqdm bar. With `shown=None` it shows in a notebook or a terminal, and not in a log."""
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
