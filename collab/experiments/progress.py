"""A sweep's progress: its bar, and keeping the finished points when it is interrupted."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from IPython.display import display

from collab.experiments.live import notebook

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class Points:
    """The rows of a sweep, as its points finish. An interrupt is noted in `meta`."""

    def __init__(self, total: int, meta: dict[str, Any]) -> None:
        self.rows: list[dict[str, Any]] = []
        self._total, self._done, self._meta = total, 0, meta

    @contextmanager
    def measuring(self, title: str, shown: bool | None) -> Iterator[None]:
        """An interrupt only ends the block, unless there is nothing to keep yet."""
        try:
            with progress_bar(self._total, title, shown) as self._bar:
                yield
        except KeyboardInterrupt:
            if not self.rows:
                raise
            note = f"Interrupted after {self._done} of {self._total} points"
            self._meta |= {"interrupted": True, "notes": [note]}
            warnings.warn(f"{note}; the result holds those.", stacklevel=4)

    def begin(self, label: str) -> None:
        self._bar.set_postfix_str(label)

    def finish(self, rows: Iterable[dict[str, Any]]) -> None:
        self.rows += list(rows)  # all of a point's rows or none
        self._done += 1
        self._bar.update()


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
