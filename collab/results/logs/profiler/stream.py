"""A trace's JSON, one event at a time: a file may be gigabytes long, or stop in the middle."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

EVENTS = "traceEvents"
_CHUNK, _LARGEST_VALUE = 2**20, 2**26
_LOOK_AHEAD = 64  # characters, so that no number is cut at the end of a chunk
_BETWEEN = re.compile(r"[\s,:]*")
_SIGNS = re.compile(r'\s*\{.*"(traceEvents|distributedInfo|deviceProperties)"', re.DOTALL)
_decode = json.JSONDecoder(strict=False).raw_decode  # kernels' names may hold control characters


class CutShort(ValueError):
    """The file ends early, or is not JSON from here on."""


def _texts(path: Path) -> Iterator[str]:
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            decode = codecs.getincrementaldecoder(json.detect_encoding(file.peek(4)))(
                "replace"
            ).decode
            while chunk := file.read1(_CHUNK):
                yield decode(chunk)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise CutShort("its compressed data is cut short or damaged") from None


def is_trace(path: Path) -> bool:
    """Judged by its start. A pipe is not looked at, since that would empty it."""
    try:
        return path.is_file() and bool(_SIGNS.match(next(_texts(path), "")[:8192]))
    except CutShort:
        return False


class _Reader:
    def __init__(self, path: Path) -> None:
        self._texts, self._text, self._at, self._lines = _texts(path), "", 0, 1

    def _read_on(self) -> bool:
        """At least double what is unread, so that a long value is not decoded too often."""
        parts = [self._text[self._at :]]
        wanted = len(parts[0])
        while wanted >= 0 and (more := next(self._texts, None)) is not None:
            parts.append(more)
            wanted -= len(more)
        self._lines += self._text.count("\n", 0, self._at)
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _cut_short(self, at: int) -> CutShort:
        line = self._lines + self._text.count("\n", 0, at)
        return CutShort(f"it is cut short or damaged at line {line:,}")

    def _to_next(self) -> None:
        while True:
            self._at = _BETWEEN.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - self._at > _LOOK_AHEAD or not self._read_on():
                return

    def takes(self, bracket: str) -> bool:
        """Whether `bracket` comes next, and if so pass it."""
        self._to_next()
        self._at += (found := self._text.startswith(bracket, self._at))
        return found

    def value(self) -> Any:
        self._to_next()
        while True:
            try:
                value, self._at = _decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                error_at = self._cut_short(error.pos)
                if len(self._text) - self._at > _LARGEST_VALUE or not self._read_on():
                    raise error_at from None
            except RecursionError:
                raise self._cut_short(self._at) from None


def entries(path: Path) -> Iterator[tuple[str, Any]]:
    """The file's keys with their values, and `EVENTS` with each of the events."""
    reader = _Reader(path)
    reader.takes("{")
    while not reader.takes("}"):
        key = str(reader.value())
        if key == EVENTS and reader.takes("["):
            while not reader.takes("]"):
                yield key, reader.value()
        else:
            yield key, reader.value()
