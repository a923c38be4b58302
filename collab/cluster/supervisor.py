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
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

# A killed MPI or NCCL job leaves these. Other files that the ranks have open are the user's.
_SHARED_MEMORY = tuple(
    f"/dev/shm/{name}" for name in ("mpich_", "ucx_", "vader_segment", "sm_segment", "nccl-", "psm")
)
_PR_SET_CHILD_SUBREAPER = 36
ENDINGS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_TICK = 0.1
_START_UP_SECONDS = 20

Children = dict[str, subprocess.Popen[bytes]]


def shared_files(processes: list[psutil.Process]) -> set[str]:
    paths: list[str] = []
    for process in processes:
        with contextlib.suppress(OSError, psutil.Error):
            maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
            paths += [
                line[line.index("/dev/shm/") :] for line in maps.splitlines() if "/dev/shm/" in line
            ]
            paths += [file.path for file in process.open_files()]
    return {path for path in paths if path.startswith(_SHARED_MEMORY)}


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_descendants(files: set[str]) -> None:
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
    began, ticks = time.monotonic(), 0
    # A child that the owner forked would keep the input open, so watch the owner as well.
    while os.getppid() == owner and not select.select([sys.stdin], [], [], _TICK)[0]:
        for name, child in children.items():
            if child.poll() is not None:
                output = (folder / f"{name}.log").read_text(errors="replace")[-6000:]
                print(json.dumps({"name": name, "status": child.returncode, "output": output}))
                return
        ticks += 1
        if ticks % 10 == 0 and time.monotonic() - began < _START_UP_SECONDS:
            files |= shared_files(descendants())  # a crash hides them


def ask_to_stop(children: Children, seconds: float) -> None:
    for child in children.values():
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(seconds)


def main() -> None:
    adopt_orphans()
    for number in ENDINGS:
        signal.signal(number, lambda *_: sys.exit(1))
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
        for number in ENDINGS:
            signal.signal(number, signal.SIG_IGN)
        if plan.get("grace"):
            files |= shared_files(descendants())
            ask_to_stop(children, plan["grace"])
        end_descendants(files)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
