"""Showing what the ranks print and display: in rank order, and the same thing only once."""

import json
import sys
import time
from collections.abc import Mapping
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display, publish_display_data

from collab.communication.checks.wording import grouped
from collab.costs.units import name_ranks

_STREAMS = ("stdout", "stderr")
_REDRAW_SECONDS = 1.0


class Status:
    """A line about a wait: rewritten in a notebook, and elsewhere printed when it changes."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown = ""

    def show(self, text: str) -> None:
        if text == self._shown:
            return
        self._shown = text
        if not hasattr(get_ipython(), "kernel"):
            print(text, file=sys.stderr, flush=True)
        elif self._handle is None:
            self._handle = display({"text/plain": text}, raw=True, display_id=True)
        else:
            self._handle.update({"text/plain": text}, raw=True)

    def clear(self) -> None:
        if self._handle is not None:
            self._handle.update({}, raw=True)
        self._handle, self._shown = None, ""


class Outputs:
    """`captured` is each rank's ipyparallel metadata, which fills up while the cell runs."""

    def __init__(
        self, captured: Mapping[int, Any], live: bool = True, groupby: str = "type"
    ) -> None:
        self._captured = dict(sorted(captured.items()))
        self._live, self._groupby = live, groupby
        self._in_notebook = hasattr(get_ipython(), "kernel")
        self._due = time.monotonic() + _REDRAW_SECONDS
        self._handle: Any = None
        self._shown = ""
        self._lines_printed = {(rank, name): 0 for rank in captured for name in _STREAMS}

    def update(self, note: str = "") -> None:
        """Show a long cell's text so far: in a notebook, in one output that is rewritten."""
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _REDRAW_SECONDS / (4 if self._in_notebook else 1)
        if self._in_notebook:
            self._redraw((self._text() if self._live else "") + note)
            return
        if self._live:
            self._print_streams(list(self._captured), whole_lines_only=True)
        if note and note != self._shown:
            print(note, file=sys.stderr)
            self._shown = note

    def finish(self) -> None:
        everyone = list(self._captured)
        if self._handle is not None:
            self._redraw(self._text())
        parties = [everyone]
        if self._groupby == "engine":
            parties = grouped(everyone, self._everything_of)
        for ranks in parties:
            if self._handle is None:
                self._print_streams(ranks)
            self._show_displays(ranks)

    def _text(self) -> str:
        return "".join(
            _labelled({rank: captured[name] for rank, captured in self._captured.items()})
            for name in _STREAMS
        )

    def _redraw(self, text: str) -> None:
        if text != self._shown:
            self._shown, bundle = text, {"text/plain": text.rstrip("\n")} if text else {}
            if self._handle is None:
                self._handle = display(bundle, raw=True, display_id=True)
            else:
                self._handle.update(bundle, raw=True)

    def _print_streams(self, ranks: list[int], whole_lines_only: bool = False) -> None:
        for name in _STREAMS:
            texts = {}
            for rank in ranks:
                lines = self._captured[rank][name].splitlines(keepends=True)
                if whole_lines_only and lines and not lines[-1].endswith("\n"):
                    lines.pop()
                texts[rank] = "".join(lines[self._lines_printed[rank, name] :])
                self._lines_printed[rank, name] = len(lines)
            if text := _labelled(texts):
                print(text, end="", file=getattr(sys, name), flush=True)

    def _displays_of(self, rank: int) -> list[dict[str, Any]]:
        captured = self._captured[rank]
        return [*captured["outputs"], *filter(None, [captured["execute_result"]])]

    def _everything_of(self, rank: int) -> str:
        data = [shown["data"] for shown in self._displays_of(rank)]
        return json.dumps([data, *(self._captured[rank][name] for name in _STREAMS)], default=repr)

    def _show_displays(self, ranks: list[int]) -> None:
        items = [
            (index, rank, shown)
            for rank in ranks
            for index, shown in enumerate(self._displays_of(rank))
        ]
        if self._groupby == "order":
            items.sort(key=lambda item: item[0])
        for alike in grouped(
            items, lambda item: (item[0], json.dumps(item[2]["data"], default=repr))
        ):
            owners, shown = [rank for _, rank, _ in alike], alike[0][2]
            text = _label(owners, shown["data"].get("text/plain", ""))
            if not self._in_notebook:
                print(text)
            elif shown["data"].keys() == {"text/plain"}:
                publish_display_data({"text/plain": text})
            else:
                print(f"[{name_ranks(owners)}]", flush=True)
                publish_display_data(shown["data"], shown.get("metadata") or {})


def _label(ranks: list[int], text: str) -> str:
    text = text.rstrip("\n")
    separator = "\n" if "\n" in text else " "
    return f"[{name_ranks(ranks)}]{separator}{text}"


def _labelled(texts: Mapping[int, str]) -> str:
    groups = grouped((rank for rank, text in texts.items() if text), texts.__getitem__)
    return "".join(_label(ranks, texts[ranks[0]]) + "\n" for ranks in groups)
