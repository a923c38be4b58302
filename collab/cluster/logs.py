"""Reading the engines' log to learn which rank ended, how, and what it printed.

MPI launchers report a death late, each in its own way, or not at all. So every rank runs under a
small shell script that writes its exit status to the log.
"""

import os
import re
import shlex
import signal
from pathlib import Path

from collab.cluster.processes import RANK_VARIABLES
from collab.communication import source_lines

_EXIT_LINE = re.compile(r"collab: rank (\d+) ended with status (\d+)\n?")
_NOISE = re.compile(
    r"(Killed|Terminated)$|collab: line \d+: "  # the shell's own words on a death
    r"|Extension modules:"  # the list that ends a Python crash report
    r"|==== backtrace|={20,}$| ?\d+ +(0x\w+ |/\S+\()"  # the C stack that UCX prints
)
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT")


def exit_logger(log: Path | None = None, output_too: bool = False) -> list[str]:
    """A prefix for a rank's command that writes its exit status to `log`, or else to stderr.

    With `output_too` its output goes straight there: MPICH's gforker stops at a non-ASCII byte.
    """
    rank = "".join(f"${{{name}:-" for name in RANK_VARIABLES) + "}" * len(RANK_VARIABLES)
    where = f">>{shlex.quote(str(log))}" if log else ">&2"
    run = f'"$@" {where} 2>&1' if output_too else '"$@"'
    script = f'{run}; s=$?; echo "collab: rank {rank} ended with status $s" {where}; exit $s'
    # macOS keeps these from its own programs, and so from whatever they start.
    kept = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("DYLD_")]
    return ["/bin/sh", "-c", script, "collab", *(["env", *kept] if kept else [])]


def first_death(log: str, failed: bool = False) -> str | None:
    """Which rank ended first, or `failed` first, and how. The others end because of that one."""
    lines = (line for line in _EXIT_LINE.finditer(log) if not failed or int(line[2]))
    if not (line := next(lines, None)):
        return None
    status = int(line[2])  # a shell adds 128 to a signal's number
    by_signal = status - 128 in signal.valid_signals()
    return f"rank {line[1]} died: it {describe_exit(128 - status if by_signal else status)}"


def describe_exit(status: int) -> str:
    """`status` is as subprocess gives it: a signal's number is negative."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    if name in _CRASHES:
        return f"crashed with {name}"
    hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def read(log: Path, start: int = 0) -> str:
    """The text from byte `start`, and at most the last megabyte. A missing log is empty."""
    try:
        with log.open("rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - (1 << 20)))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def excerpt(text: str) -> str:
    """Both ends of a long log, since the first rank to fail is the cause and the others follow."""
    lines = [line[:500] for line in text.splitlines()]
    return "\n".join(lines if len(lines) <= 70 else [*lines[:40], "...", *lines[-30:]])


def for_user(log: str) -> str:
    """An excerpt without noise. A crash prints the whole stack, of which the user's part helps."""

    def helps(line: str) -> bool:
        if frame := re.match(r'  File "(.*)", line', line):
            return source_lines.is_users(frame[1])
        return bool(line.strip()) and not _NOISE.match(line)

    return excerpt("\n".join(filter(helps, _EXIT_LINE.sub("", log).splitlines())))
