"""Showing what the ranks print and display: in rank order, and the same thing only once."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise, zip_longest
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display, publish_display_data

from collab.cluster.notebook.interrupts import postponed_interrupts
from collab.cluster.notebook.screens import DISPLAYS, STREAMS, Message, Screen
from collab.communication.checks.wording import grouped
from collab.costs.units import name_ranks

Output = tuple[dict[str, Any], dict[str, Any]]  # data by MIME type, and metadata
Mark = dict[tuple[int, str], int]  # by rank and kind, how many lines or displays come before it

_REDRAW_SECONDS = 1.0
_PAGE_CHARACTERS = 4000
_PAGE_OUTPUTS = 16
_BLANK: Output = ({}, {})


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
    """The output of one request, from each rank's messages as they come.

    A notebook can only replace an output whole. So a long cell's output is cut into pages, and
    only the last is rewritten as it grows: the traffic stays in proportion to the text.
    """

    def __init__(
        self, messages: Mapping[int, Sequence[Message]], live: bool = True, groupby: str = "type"
    ) -> None:
        self._live, self._groupby = live, groupby
        self._in_notebook = hasattr(get_ipython(), "kernel")
        self._screens = {r: Screen(messages[r], self._in_notebook) for r in sorted(messages)}
        self._due = time.monotonic() + _REDRAW_SECONDS
        self._marks = [self._end()]  # where each page begins
        self._full_pages: list[list[Output]] = []
        self._last_end = self._end()
        self._handles: list[Any] = []
        self._shown: list[Output] = []
        self._note = ""

    def update(self, note: str = "") -> None:
        """Show what a long cell has put out so far, and `note` below it."""
        if time.monotonic() >= self._due:
            with postponed_interrupts():  # half an update would lose lines, or show them twice
                self._update(note)

    def _update(self, note: str) -> None:
        self._catch_up()
        pause = _REDRAW_SECONDS
        if self._in_notebook:
            outputs = self._turn_pages() if self._live else []
            if not outputs or _characters(outputs[-1:]) < _PAGE_CHARACTERS / 4:
                pause /= 4
            self._draw(outputs + _plain(note))
        else:
            if self._live:
                start, self._marks = self._marks[-1], [self._settled()]
                self._print(list(self._screens), start, self._marks[-1])
            if note and note != self._note:
                print(note, file=sys.stderr)
        self._note, self._last_end, self._due = note, self._end(), time.monotonic() + pause

    def finish(self) -> None:
        self._catch_up()
        everyone = list(self._screens)
        if self._handles:
            self._draw([*chain(*self._full_pages), *self._page(self._marks[-1])])
        elif self._groupby == "engine":
            for ranks in grouped(everyone, self._everything_of):
                self._print(ranks, self._marks[-1])
        else:
            self._print(everyone, self._marks[-1])

    def _catch_up(self) -> None:
        for rank, screen in self._screens.items():
            screen.catch_up()
            if screen.was_cleared:
                for mark in (*self._marks, self._last_end):
                    mark.update({(rank, kind): 0 for kind in screen.items})
        if any(screen.was_cleared or screen.was_updated for screen in self._screens.values()):
            self._full_pages = [self._page(start, end) for start, end in pairwise(self._marks)]

    def _end(self) -> Mark:
        return {
            (rank, kind): len(items)
            for rank, screen in self._screens.items()
            for kind, items in screen.items.items()
        }

    def _settled(self) -> Mark:
        """Where a page can end without splitting lines that several ranks have in common.

        That is as far as any rank had printed at the last redraw: the others have caught up since.
        """
        furthest = dict.fromkeys((*STREAMS, DISPLAYS), 0)
        for (_, kind), count in self._last_end.items():
            furthest[kind] = max(furthest[kind], count)
        return {key: min(count, furthest[key[1]]) for key, count in self._end().items()}

    def _turn_pages(self) -> list[Output]:
        """All the output so far. Begins a new page if the last is full."""
        start, end = self._marks[-1], self._settled()
        page = self._page(start, end)
        if _characters(page[:1]) > _PAGE_CHARACTERS or len(page) > _PAGE_OUTPUTS:
            self._marks.append(end)
            self._full_pages.append(page)
        return [*chain(*self._full_pages), *self._page(self._marks[-1])]

    def _page(self, start: Mark, end: Mark | None = None) -> list[Output]:
        everyone = list(self._screens)
        page = _plain("".join(self._text(everyone, name, start, end) for name in STREAMS))
        for owners, shown in self._displays(everyone, start, end):
            if shown["data"].keys() == {"text/plain"}:
                page += _plain(_label(owners, shown["data"]["text/plain"]))
            else:
                page += _plain(f"[{name_ranks(owners)}]")
                page.append((shown["data"], shown.get("metadata") or {}))
        return page

    def _draw(self, outputs: list[Output]) -> None:
        """Send the outputs that have changed. One cannot be removed, so it is made blank."""
        for index, (new, old) in enumerate(zip_longest(outputs, self._shown, fillvalue=_BLANK)):
            if index == len(self._handles):
                self._handles.append(display(new[0], metadata=new[1], raw=True, display_id=True))
            elif new != old:
                self._handles[index].update(new[0], metadata=new[1], raw=True)
        self._shown = outputs

    def _print(self, ranks: list[int], start: Mark, end: Mark | None = None) -> None:
        """Print what cannot be redrawn: in a terminal, or when a short cell has ended."""
        for name in STREAMS:
            if text := self._text(ranks, name, start, end):
                print(text, end="", file=getattr(sys, name), flush=True)
        for owners, shown in self._displays(ranks, start, end):
            text = _label(owners, shown["data"].get("text/plain", ""))
            if not self._in_notebook:
                print(text)
            elif shown["data"].keys() == {"text/plain"}:
                publish_display_data({"text/plain": text})
            else:
                print(f"[{name_ranks(owners)}]", flush=True)
                publish_display_data(shown["data"], shown.get("metadata") or {})

    def _between(self, rank: int, kind: str, start: Mark, end: Mark | None) -> list[Any]:
        return self._screens[rank].items[kind][start[rank, kind] : end[rank, kind] if end else None]

    def _text(self, ranks: list[int], stream: str, start: Mark, end: Mark | None) -> str:
        texts = {rank: "".join(self._between(rank, stream, start, end)) for rank in ranks}
        if end is None:
            texts = {r: text + self._screens[r].unfinished[stream] for r, text in texts.items()}
        groups = grouped((rank for rank, text in texts.items() if text), texts.__getitem__)
        return "".join(_label(alike, texts[alike[0]]) + "\n" for alike in groups)

    def _displays(
        self, ranks: list[int], start: Mark, end: Mark | None
    ) -> list[tuple[list[int], dict[str, Any]]]:
        """Each different display, with the ranks that have it."""
        items = [
            (index, rank, shown)
            for rank in ranks
            for index, shown in enumerate(self._between(rank, DISPLAYS, start, end))
            if shown["data"]
        ]
        if self._groupby == "order":
            items.sort(key=lambda item: item[0])
        groups = grouped(items, lambda item: (item[0], json.dumps(item[2]["data"], default=repr)))
        return [([rank for _, rank, _ in alike], alike[0][2]) for alike in groups]

    def _everything_of(self, rank: int) -> str:
        screen = self._screens[rank]
        data = [shown["data"] for shown in screen.items[DISPLAYS]]
        lines = [screen.items[name] for name in STREAMS]
        return json.dumps([data, lines, screen.unfinished], default=repr)


def _plain(text: str) -> list[Output]:
    return [({"text/plain": text.rstrip("\n")}, {})] if text else []


def _characters(outputs: list[Output]) -> int:
    return sum(len(data.get("text/plain", "")) for data, _ in outputs)


def _label(ranks: list[int], text: str) -> str:
    text = text.rstrip("\n")
    separator = "\n" if "\n" in text else " "
    return f"[{name_ranks(ranks)}]{separator}{text}"
