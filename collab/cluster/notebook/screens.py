"""What one rank has printed and displayed in a request, as a notebook of its own would show it."""

from collections.abc import Sequence
from typing import Any

STREAMS = ("stdout", "stderr")
DISPLAYS = "displays"
Message = tuple[str, dict[str, Any]]  # its type and content
# Longer lines are kept in pieces, so that a line which never ends need not be sent whole each time.
_LONGEST_LINE = 1000


class Screen:
    """`messages` fills up while the request runs. Without `erasable`, nothing is ever cleared."""

    def __init__(self, messages: Sequence[Message], erasable: bool) -> None:
        self._messages, self._read, self._erasable = messages, 0, erasable
        self._clear()
        self.was_cleared = self.was_updated = False

    def _clear(self) -> None:
        # Each stream's finished lines, and the displays.
        self.items: dict[str, list[Any]] = {kind: [] for kind in (*STREAMS, DISPLAYS)}
        self.unfinished = dict.fromkeys(STREAMS, "")
        self.was_cleared, self._clear_at_next_output = True, False

    def catch_up(self) -> None:
        self.was_cleared = self.was_updated = False
        for kind, content in self._messages[self._read :]:
            self._read += 1
            if kind == "clear_output" and self._erasable:
                self._clear_at_next_output = True
                if not content["wait"]:
                    self._clear()
            elif kind == "update_display_data":
                self._update(content)
            elif kind in ("stream", "display_data", "execute_result"):
                if self._clear_at_next_output:
                    self._clear()
                if kind == "stream":
                    self._write(content["name"], content["text"])
                else:
                    self.items[DISPLAYS].append(content)

    def _write(self, stream: str, text: str) -> None:
        *lines, rest = map(_overwritten, (self.unfinished[stream] + text).split("\n"))
        for line in lines:
            self.items[stream] += _pieces(f"{line}\n")
        *pieces, self.unfinished[stream] = _pieces(rest) or [""]
        self.items[stream] += pieces

    def _update(self, content: dict[str, Any]) -> None:
        displays = self.items[DISPLAYS]
        for index, shown in enumerate(displays):
            if shown.get("transient") == content["transient"]:
                displays[index], self.was_updated = content, True


def _overwritten(line: str) -> str:
    """What is left after carriage returns, with which progress bars redraw themselves."""
    return line[line.rstrip("\r").rfind("\r") + 1 :]


def _pieces(line: str) -> list[str]:
    return [line[start : start + _LONGEST_LINE] for start in range(0, len(line), _LONGEST_LINE)]
