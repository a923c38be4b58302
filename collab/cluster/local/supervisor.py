"""Runs a cluster's processes, and leaves nothing behind however its owner ends.

This file is run as a script. It reads one line of JSON: a folder to make, and the commands to
start by name. When its input closes, its parent dies or a command exits, it kills all its own
descendants and removes their files. In the last case it prints why, as JSON. Commands that
have work elsewhere to end, such as a queued job, are first given `grace` seconds to do so.
"""

import contextlib
import ctypes
import json
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

# A killed MPI or NCCL job leaves these. Other files that the ranks have open are the user's.
_SHARED_MEMORY = (
    *(f"/dev/shm/{name}" for name in ("mpich_", "ucx_", "vader_segment", "sm_segment", "nccl-")),
    "/dev/shm/psm",
    # MPICH's choice where there is no /dev/shm. Open MPI's is then inside the cluster's folder.
    "/tmp/mpich_shar_tmp",
    "/private/tmp/mpich_shar_tmp",
)
# Where orphans cannot be adopted, as on macOS, they are known by this variable, which they inherit.
_MARK = f"COLLAB_STARTED_BY_{secrets.token_hex(8)}"
_PR_SET_CHILD_SUBREAPER = 36
_TICK = 0.1
_LOG_END = 3000
START_UP_SECONDS = 20

Children = dict[str, subprocess.Popen[bytes]]


def shared_files(processes: list[psutil.Process]) -> set[str]:
    """The shared memory of MPI and NCCL that these processes have open."""
    paths: list[str] = []
    for process in processes:
        with contextlib.suppress(OSError):  # only Linux has /proc
            maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
            paths += [
                line[line.index("/dev/shm/") :] for line in maps.splitlines() if "/dev/shm/" in line
            ]
        with contextlib.suppress(OSError, psutil.Error):
            paths += [file.path for file in process.open_files()]
    return {path for path in paths if path.startswith(_SHARED_MEMORY)}


def descendants() -> list[psutil.Process]:
    found = set(psutil.Process().children(recursive=True))
    if _MARK in os.environ:
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if process.pid != os.getpid() and _MARK in process.environ():
                    found |= {process, *process.children(recursive=True)}
    return list(found)


def adopt_orphans() -> None:
    """Call this before starting anything, so that `descendants` finds them all."""
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        os.environ[_MARK] = "1"


def end_all(children: Iterable[subprocess.Popen[bytes]], grace: float, files: set[str]) -> None:
    """Give the children `grace` seconds to stop, kill all descendants, and remove shared memory."""
    if grace:
        files |= shared_files(descendants())
        for child in children:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(grace)
    deadline = time.monotonic() + 10
    while (processes := descendants()) and time.monotonic() < deadline:
        # Stopped first, so that none makes a file or a child after it has been looked at.
        send_all(processes, signal.SIGSTOP)
        files |= shared_files(processes)
        send_all(processes, signal.SIGKILL)
        time.sleep(0.01)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    for path in files:
        with contextlib.suppress(OSError):
            Path(path).unlink()


def send_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def supervise(folder: Path, children: Children, owner: int, files: set[str]) -> None:
    """Returns when the owner or one of the children is done."""
    began, ticks = time.monotonic(), 0
    # A child that the owner forked would keep the input open, so watch the owner as well.
    while os.getppid() == owner and not select.select([sys.stdin], [], [], _TICK)[0]:
        for name, child in children.items():
            if child.poll() is not None:
                output = (folder / f"{name}.log").read_text(errors="replace")
                if len(output) > 2 * _LOG_END:  # it must fit in the pipe, and begins with the cause
                    output = f"{output[:_LOG_END]}\n...\n{output[-_LOG_END:]}"
                print(json.dumps({"name": name, "status": child.returncode, "output": output}))
                return
        ticks += 1
        if ticks % 10 == 0 and time.monotonic() - began < START_UP_SECONDS:
            files |= shared_files(descendants())  # a crash hides them


def exit_on_signals(status: int) -> None:
    """Turn the first request to end into SystemExit. Later ones must not cut the clean-up short."""

    def leave(number: int, frame: object) -> None:
        _handle_signals(signal.SIG_IGN)
        sys.exit(status)

    _handle_signals(leave)


def _handle_signals(handler: Any) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, handler)


def main() -> None:
    adopt_orphans()
    exit_on_signals(1)
    if not (line := sys.stdin.readline()):
        return
    plan = json.loads(line)
    folder, files, children = Path(plan["folder"]), set[str](), Children()
    folder.mkdir(mode=0o700)
    try:
        for name, command in plan["commands"].items():
            with (folder / f"{name}.log").open("ab") as log:
                children[name] = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
        supervise(folder, children, plan["owner"], files)
    finally:
        _handle_signals(signal.SIG_IGN)
        end_all(children.values(), plan.get("grace", 0), files)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
