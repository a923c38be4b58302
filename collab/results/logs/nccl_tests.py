"""The output of nccl-tests, in its layouts from 2017 on. The out-of-place time is the one read."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal

from collab.results.logs.text import Line, LogTable, collective_within, is_number
from collab.results.provenance import NCCL_TESTS

_HEADER = re.compile(r"#?\s*(size\s+count|bytes\s+N)\s+type\s.*time\s+algbw\s+busbw")
_RESULT_COLUMN = re.compile(r"time|algbw|busbw|#wrong|error|res|i_\w+%?|timestamp")
_ROW = re.compile(r"\d+\s+\d+(\s+[a-z]|$)")
_DEVICE = re.compile(
    r"#?\s*Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)\s+device\s+\d+\s+"
    r"\[[^\]]*\]\s*(.*)"
)
_DEBUG = re.compile(r":\d+:\d+ \[\d+\] (\S+ )?NCCL (INFO|WARN|TRACE)")
_LAST_FIELD = re.compile(r"sum|prod|min|max|avg|none|float|half|double|N/A|-?[\d.]+(e[-+]\d\d)?|")
# "rccl-tests: Version" has lost its first word by now, which looks like a launcher's prefix.
_AMD = re.compile(r"^Version \S+$|RCCL version|\] AMD ")
_WITHOUT_FORMULA = ("hypercube",)
# By whether a row names a reduction, and a root. The sendrecv test prints "sum".
_CANDIDATES = {
    (True, True): ("reduce",),
    (True, False): ("allreduce", "reduce_scatter", "sendrecv"),
    (False, True): ("broadcast", "gather", "scatter"),
    (False, False): ("allgather", "alltoall", "sendrecv"),
}


@dataclass
class _Preamble:
    """What is printed before a table."""

    seen: bool = False
    amd: bool = False
    name: str | None = None
    devices: dict[int, tuple[str, str, str]] = field(default_factory=dict)
    logged_sizes: set[int] = field(default_factory=set)

    def world_size(self) -> int | None:
        groups = [group for group, _, _ in self.devices.values()]
        if len(set(groups)) > 1:  # the ranks were split into communicators that run side by side
            return groups.count(groups[0])
        if self.devices and len(self.devices) == max(self.devices) + 1:
            return len(self.devices)
        return min(self.logged_sizes) if len(self.logged_sizes) == 1 else None

    def environment(self) -> dict[str, object]:
        if not self.devices:
            return {}
        _, hosts, gpus = zip(*self.devices.values(), strict=True)
        device = "rocm" if self.amd else "cuda"
        return {"device": device, "gpu": " and ".join(dict.fromkeys(gpus)), "hosts": len({*hosts})}


def _without_debug(text: str, hosts: set[str]) -> str:
    """A line without NCCL's "host:pid:tid [gpu] NCCL INFO ...", which can begin within a row."""
    debug = _DEBUG.search(text) if "NCCL " in text else None
    if debug is None:
        return text.partition("NCCL version")[0].strip()
    before, _, glued = text[: debug.start()].rpartition(" ")
    if not before:
        hosts.add(glued)
        return ""
    if host := max((name for name in hosts if glued.endswith(name)), key=len, default=""):
        return f"{before} {glued.removesuffix(host)}"
    last = _LAST_FIELD.match(glued)
    return f"{before} {last[0] if last else ''}"


def _bounds(word: str) -> tuple[float, float]:
    """The range of the values that print as `word`."""
    half = 0.51 * 10.0 ** int(Decimal(word).as_tuple().exponent)
    return max(float(word) - half, 0), float(word) + half


class _Table:
    """A table that is being read. A row may arrive in pieces, between debug lines."""

    def __init__(self, header: Line, preamble: _Preamble) -> None:
        names = header.text.lstrip("#").replace("cputime", "time").split()
        self.has_root = "root" in names
        self.results = [name for name in names if _RESULT_COLUMN.fullmatch(name)]
        self.width = len(self.results) + self.results.count("timestamp")
        self.per_second = 1e3 if names[0] == "bytes" else 1e6
        self.preamble = preamble
        self.found = LogTable(NCCL_TESTS, header.number, bus_ratio=(0, math.inf), ascending=True)
        self.partial: Line | None = None

    def take(self, line: Line) -> None:
        if "(elements)" in line.text:
            self.per_second = 1e3 if "(ms)" in line.text else 1e6
        elif _ROW.match(line.text) or (not line.ended and line.text.isdigit()):
            self._refuse_partial()
            self._parse(line)
        elif self.partial and is_number(line.text.split()[0]):
            self._parse(self.partial._replace(text=f"{self.partial.text} {line.text}"))

    def _refuse_partial(self) -> None:
        if self.partial:
            raise self.partial.error("this nccl-tests row is cut short")

    def _parse(self, line: Line) -> None:
        words = line.text.split()
        rest = words[3:]
        reduction = rest.pop(0) if rest and rest[0].isalpha() else "none"
        root = rest.pop(0) if rest and self.has_root else "-1"
        self.partial = line if len(rest) < self.width else None
        if self.partial:
            return
        values = rest[: len(self.results) - self.results.count("timestamp")]
        if not (all(map(is_number, rest[:3])) and re.fullmatch(r"-?\d{1,9}", root)) or (
            len(rest) > self.width and is_number(rest[self.width])
        ):
            raise line.error("this row does not match the columns of its nccl-tests table")
        size, seconds = int(words[0]), float(rest[0]) / self.per_second
        found = self.found
        settings = {"dtype": words[2], "redop": reduction, "root": int(root)}
        found.rows.append({"bytes": size, "seconds": seconds, **settings})
        checks = [v for name, v in zip(self.results, values, strict=False) if name == "#wrong"]
        if any(is_number(check) and float(check) > 0 for check in checks):
            found.problems.append(f"line {line.number}: nccl-tests found wrong values")
        found.candidates = _CANDIDATES[reduction != "none", not root.startswith("-")]
        if found.bus_ratio and all(math.isfinite(float(word)) for word in rest[:3]):
            time, algbw, busbw = map(_bounds, rest[:3])
            low = max(found.bus_ratio[0], busbw[0] / algbw[1])
            high = min(found.bus_ratio[1], busbw[1] / algbw[0] if algbw[0] else math.inf)
            found.bus_ratio = (low, high)
            fewest, most = (
                t * rate / self.per_second * 1e9 for t, rate in zip(time, algbw, strict=True)
            )
            if not fewest * 0.98 <= size <= most * 1.02:
                found.problems.append(f"line {line.number}: algbw is not the size over the time")

    def finish(self, last: Line, ending: str) -> LogTable:
        """`ending` is "footer", "failure" or "none"."""
        found, preamble = self.found, self.preamble
        if ending == "failure":
            found.problems.append(f"line {last.number}: the test failed, {len(found.rows)} rows in")
        else:
            self._refuse_partial()
            # People paste bare tables; only a log with its preamble should have its footer.
            if not found.rows or (ending == "none" and preamble.seen):
                stop = f"the table is cut short, {len(found.rows)} rows in"
                found.problems.append(f"line {last.number}: {stop}")
        if preamble.name:  # the program's, which may have been renamed to anything
            others = (name for name in _WITHOUT_FORMULA if name in preamble.name)
            found.collective = collective_within(preamble.name) or next(others, None)
        found.world_size = preamble.world_size()
        found.meta = {"environment": preamble.environment()}
        for row in found.rows:
            row["transport"] = "rccl" if preamble.amd else "nccl"
        return found


def tables(lines: list[Line]) -> Iterator[LogTable]:
    """Every nccl-tests table in the lines, empty ones included."""
    preamble, table = _Preamble(), None
    hosts: set[str] = set()
    for line in lines:
        if "nranks" in line.text and (size := re.search(r"\bnranks (\d+)", line.text)):
            (table.preamble if table else preamble).logged_sizes.add(int(size[1]))
        text = _without_debug(line.text, hosts)
        if not text:
            continue
        name = re.search(r"Collective test starting: (\S+)", text)
        device, header = _DEVICE.match(text), _HEADER.match(text)
        opening = "nThread" in text and "nGpus" in text
        if table:
            footer = "Out of bounds values" in text or "Avg bus bandwidth" in text
            failure = "Test " in text and "failure" in text
            if footer or failure or name or device or header or opening:
                if footer and "FAILED" in text:
                    table.found.problems.append(f"line {line.number}: nccl-tests' check failed")
                yield table.finish(line, "footer" if footer else "failure" if failure else "none")
                table = None
            else:
                table.take(line._replace(text=text))
        if name or (opening and preamble.seen):  # the test before may have died without a table
            preamble = _Preamble(name=name[1].rpartition("/")[2] if name else None)
        if (preamble.seen or device) and _AMD.search(text):
            preamble.amd = True
        if opening:
            preamble.seen = True
        elif device:
            preamble.devices[int(device[1])] = (device[2], device[3], device[4])
            hosts.add(device[3])
        elif header:
            table, preamble = _Table(line._replace(text=text), preamble), _Preamble()
    if table:
        yield table.finish(lines[-1], "none")
    elif preamble.seen or preamble.name:
        problem = f"line {lines[-1].number}: the log is cut short before a test's table"
        yield LogTable(NCCL_TESTS, lines[-1].number, problems=[problem])
