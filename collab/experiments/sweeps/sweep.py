"""What all sweeps do alike: collect rows and notes, and keep them if the sweep is cut short."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import collab
from collab.costs import Link, cost
from collab.costs.formulas import Cost
from collab.errors import ClusterError, RankError
from collab.experiments.sweeps.progress import halt_queued_cells, progress_bar

LONG_SECONDS = 15 * 60


class Sweep:
    """A sweep of `total` points. Inside `running`, call `begin` and `finish` for each.

    `tabulate(rows, meta)` makes the result, where the rows are not yet those of its table.
    """

    def __init__(
        self,
        cluster: Any,
        kind: str,
        total: int,
        tabulate: Callable[[list[Any], dict[str, Any]], collab.Result] | None = None,
        unit: str = "points",
    ) -> None:
        self.meta: dict[str, Any] = {"kind": kind, "environment": cluster.environment, "notes": []}
        self.rows: list[Any] = []
        self.done, self._total, self._unit, self._tabulate = 0, total, unit, tabulate

    @contextmanager
    def running(self, title: str, progress: bool | None) -> Iterator[None]:
        """Once a point has finished, an interrupt only ends the block, and any other exception
        carries what has been measured as its `result`."""
        try:
            with progress_bar(self._total, title, progress) as self._bar:
                yield
        except KeyboardInterrupt:
            if not self.rows:
                raise
            halt_queued_cells()
            warn(f"{self._cut_short('Interrupted')}; the result holds those.")
        except Exception as error:
            failure: Any = error
            failure.result = None
            if self.rows:
                kept = f"{self._cut_short('Stopped')}. They are in this error's `result`."
                failure.result = self.result()
                if isinstance(error, RankError | ClusterError):  # IPython shows only their message
                    error.args = (f"{error}\n\n{kept}",)
                else:
                    error.add_note(kept)
            raise

    def begin(self, label: str) -> None:
        self._bar.set_postfix_str(label)

    def advance(self, share_of_point: float) -> None:
        self._bar.update(self.done + share_of_point - self._bar.n)

    def finish(self, rows: Iterable[Any]) -> None:
        self.rows += list(rows)  # all of a point's rows or none
        self.done += 1
        self.advance(0)

    def note(self, sentence: str, warning: type[Warning] | None = None) -> None:
        """Add a sentence to the result's footnote, once, and perhaps warn with it."""
        if sentence not in self.meta["notes"]:
            self.meta["notes"].append(sentence)
            if warning:
                warn(sentence, warning)

    def result(self) -> collab.Result:
        return (self._tabulate or collab.Result)(self.rows, self.meta)

    def _cut_short(self, how: str) -> str:
        sentence = f"{how} after {self.done} of {self._total} {self._unit}"
        self.meta["interrupted"] = True
        self.note(sentence)
        return sentence


@contextmanager
def refusing(*kinds: type[Exception]) -> Iterator[None]:
    """Raise these as they are, not as a `RankError`: the arguments are at fault, and no rank."""
    try:
        yield
    except RankError as error:
        if isinstance(error.cause, kinds):
            raise error.cause.with_traceback(None) from None
        raise


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called the sweep."""
    modules = (call.frame.f_globals.get("__name__", "") for call in inspect.stack(0))
    ours = takewhile(lambda name: name.startswith((__package__, "contextlib")), modules)
    warnings.warn(message, category, stacklevel=len(list(ours)) + 1)


def step_seconds(link: Link, ranks: int, sent: float) -> float:
    """About how long `link` holds up a training step in which a rank sends these bytes."""
    rounds = cost("allreduce", None, 0, ranks).rounds
    return Cost(rounds, sent).seconds(link.between(0, ranks - 1))


def warn_if_long(seconds: float, remedy: str) -> None:
    """Before a sweep begins, given the time that its emulated link alone will take."""
    if seconds > LONG_SECONDS:
        units = [(3600 * 24, "days"), (3600, "hours"), (60, "minutes")]
        size, unit = next(unit for unit in units if seconds >= 2 * unit[0])
        warn(
            f"this sweep will spend about {seconds / size:,.0f} {unit} waiting for its emulated "
            f"link. To shorten it, interrupt and choose a faster link or {remedy}."
        )
