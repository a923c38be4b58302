"""A log file as clean, numbered lines, and the tables that readers find in them."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from collab.costs import format_bytes
from collab.costs.collectives import FORMULAS

LARGEST_FILE = 64 * 2**20
_LONGEST_LINE = 10_000
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PREFIXES = re.compile(
    r"""(?:\s*+(?:
        \[(?!Caller)[^\]]{0,200}\] (?:<std\w+>)? :?   # mpirun, mpiexec -l, torchrun, kubectl
      | \d{4}-\d\d-\d\d[T ][\d:.,]++ (?:Z|[+-][\d:]++)?   # a timestamp
      | [\w.-]{1,100}+ (?: : | \s++\|(?!\s*\[Caller) ) (?=\s|$|\#)   # srun -l, pdsh, docker compose
      | >                                          # a quotation
    ))*+""",
    re.VERBOSE,
)
_COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_ALIASES = {
    "bcast": "broadcast",
    "allgatherintotensor": "allgather",
    "reducescattertensor": "reduce_scatter",
    "reducescatterblock": "reduce_scatter",
    "alltoallsingle": "alltoall",
    "alltoallw": "alltoallv",
    "reducescatterv": "reduce_scatter",
    "gatherv": "gather",
    "scatterv": "scatter",
    "inferenceallreduce": "allreduce",
    "isend": "send",
    "irecv": "recv",
    "logsummarybarrier": "barrier",
    "monitoredbarrier": "barrier",
} | {name.replace("_", ""): name for name in (*FORMULAS, "barrier")}


class Line(NamedTuple):
    """A line without its launcher's prefix. `ended` is False if the file stops within it."""

    number: int
    text: str
    ended: bool = True

    def error(self, problem: str) -> ValueError:
        """An error that points at this line."""
        return ValueError(f"line {self.number}: {problem}: {' '.join(self.text.split())[:120]!r}")


@dataclass
class LogTable:
    """One table of a log. What the log does not state is None."""

    tool: str
    line: int
    collective: str | None = None
    world_size: int | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)
    # Collectives for which the tool's size is one rank's piece of the buffer.
    sized_by_piece: tuple[str, ...] = ()
    # What the table's layout allows, and the range of busbw / algbw that its digits allow.
    candidates: tuple[str, ...] = ()
    bus_ratio: tuple[float, float] | None = None
    # Whether the tool's sizes only rise, so that a smaller one begins another run.
    ascending: bool = False
    meta: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def collective_named(name: str) -> str | None:
    """collab's name for another tool's, such as "all_reduce_perf"; None if there is none."""
    letters = re.sub(r"[^a-z]", "", name.lower())
    return _ALIASES.get(re.sub(r"(perf|perfmpi|base|coalesced|fn)$", "", letters))


def collective_within(name: str) -> str | None:
    """The one collective in a file's or a program's name, such as "all_gather_output.dat.1"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace("all2all", "alltoall")
    words, found = re.findall(r"[a-z]+", spaced), set()
    while words:
        # The most words first, or "all_reduce" would be a reduce. OSU has an "iallreduce".
        joined = {count: "".join(words[:count]) for count in (3, 2, 1)}
        named = {n: collective_named(re.sub(r"^(nccl|rccl|i)", "", w)) for n, w in joined.items()}
        taken = next((count for count, collective in named.items() if collective), 1)
        found.add(named[taken])
        del words[:taken]
    found.discard(None)
    return found.pop() if len(found) == 1 else None


def is_number(word: str) -> bool:
    """Whether `word` is a number as C prints one."""
    return bool(re.fullmatch(r"-?(\d{1,20}(\.\d*)?(e[-+]?\d{1,2})?|inf|nan)", word))


def read_lines(path: Path) -> list[Line]:
    """The file's lines that are not blank, whatever its encoding and line ends."""
    too_large = ValueError(
        f"it is larger than {format_bytes(LARGEST_FILE)}, the most that read_log takes; "
        "cut out the tables first, for instance with grep -v 'NCCL INFO'"
    )
    if (size := path.stat().st_size) > LARGEST_FILE:
        raise too_large
    with path.open("rb") as file:
        content = file.read() if size and path.is_file() else file.read(LARGEST_FILE + 1)  # a pipe
    if len(content) > LARGEST_FILE:
        raise too_large
    if content.startswith(_COMPRESSED):
        raise ValueError("it is compressed; unpack it first")
    content = re.sub(rb"\A\0{4,}", b"", content)  # the hole in a log that was emptied while open
    text = content.decode(json.detect_encoding(content), "replace")  # UTF-8, -16 or -32
    text = _COLOUR_CODES.sub("", text).replace("\ufeff", "").replace("\0", "")
    text = re.sub(r"[\u00a0\u2000-\u200a\u202f]", " ", text)  # as copied from a web page
    raw = re.split(r"\r?\r?\n|\r", text)
    lines = []
    for number, line in enumerate(raw, 1):
        if line and (clean := _PREFIXES.sub("", line[:_LONGEST_LINE], count=1).strip()):
            lines.append(Line(number, clean, ended=number < len(raw)))
    return lines
