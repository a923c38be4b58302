"""`collab run`: torchrun, with the script's communication checked, logged and paced."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from collab.cli.common import INTERRUPTED, require_writable
from collab.cluster import logs
from collab.cluster.processes import SCRIPT, import_path
from collab.costs import Link
from collab.errors import ClusterError

_TIME_TO_HEAR_ALL = 2.0
_AS_IN_TORCHRUN = ("--nproc-per-node", "--nproc_per_node")


def run(
    script: Annotated[Path, typer.Argument(help="A script that torchrun could start.")],
    args: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
    ranks: Annotated[
        int | None,
        typer.Option("-n", "--ranks", *_AS_IN_TORCHRUN, min=1, help="How many ranks to start."),
    ] = None,
    link: Annotated[
        str | None, typer.Option(help='An emulated link, such as "1 Gbit/s, 50 us".')
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Save the trace here, for collab.load or collab plot.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
) -> None:
    """Run a torchrun script on collab's backend, and sum up its communication."""
    from collab.cluster.launcher import find_launcher
    from collab.cluster.local import supervisor
    from collab.cluster.notebook.entry import choose_ranks

    if not script.is_file():
        raise ValueError(f"there is no script {script}")
    if link is not None:
        Link.parse(link)
    if trace is not None:
        require_writable(trace)
    ranks, device = choose_ranks(ranks, device)
    launcher, files = find_launcher(), set[str]()
    plan = {
        "command": [str(script), *(args or ())],
        "link": link,
        "trace": trace and str(trace.resolve()),  # the script may change folder
        "owner": os.getpid(),
    }
    supervisor.adopt_orphans()
    supervisor.exit_on_signals(INTERRUPTED)
    with (
        tempfile.TemporaryDirectory(prefix="collab-") as name,
        socket.socket(socket.AF_UNIX) as own,
    ):
        folder = Path(name)
        own.bind(str(folder / "output"))
        own.listen(ranks)
        threading.Thread(target=_lend_output, args=(own, ranks), daemon=True).start()
        (folder / "plan.json").write_text(json.dumps(plan))
        job = subprocess.Popen(
            launcher.command(ranks, *logs.exit_logger(folder / "exits"), *SCRIPT, name),
            env=launcher.environment(ranks, device, folder) | import_path(),
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for this process, which ends the rest
        )
        try:
            _watch(job, folder, ranks, files)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            status = job.poll()
            death = _death(folder)
            supervisor.end_all([job], 0, files)
        _report(folder, status, death)


def _lend_output(server: socket.socket, ranks: int) -> None:
    """The ranks write straight to this stdout and stderr, as they do under torchrun.

    Through MPICH's gforker, a stream would be closed at its first byte that is not ASCII.
    """
    with suppress(OSError):  # the job has ended before all ranks came
        for _ in range(ranks):
            with server.accept()[0] as rank:
                socket.send_fds(rank, [b"."], [1, 2])


def _watch(job: "subprocess.Popen[bytes]", folder: Path, ranks: int, files: set[str]) -> None:
    """Until the job ends, or a rank has failed and the others have said where they were."""
    from collab.cluster.local import supervisor

    deadline, began = float("inf"), time.monotonic()
    while job.poll() is None and time.monotonic() < deadline and not _death(folder):
        if (failed := len(list(folder.glob("*.failure")))) == ranks:
            return
        if failed:
            deadline = min(deadline, time.monotonic() + _TIME_TO_HEAR_ALL)
        if time.monotonic() - began < supervisor.START_UP_SECONDS:
            files |= supervisor.shared_files(supervisor.descendants())  # a crash hides them
        time.sleep(0.2)


def _death(folder: Path) -> str | None:
    """No rank may end before the summary is out, not even with status 0."""
    exits = logs.read(folder / "exits")
    return logs.first_death(exits, failed=(folder / "done").exists())


def _report(folder: Path, status: int | None, death: str | None) -> None:
    from collab.cluster.notebook.failures import explain

    reports = [json.loads(path.read_text()) for path in folder.glob("*.failure")]
    if reports:
        error = explain(sorted(reports, key=lambda report: report["rank"]), {})
        typer.echo(f"collab: {error}", err=True)
        asked = next(each["status"] for each in reports if each["rank"] == error.ranks[0])
        raise typer.Exit(asked if isinstance(asked, int) and 0 < asked < 256 else 1)
    if death or status:
        raise ClusterError(death or f"the MPI launcher ended with status {status}")
