"""One rank of `collab run`: a torchrun script, with torch.distributed on `comm`.

It reads its instructions from `plan.json` in a folder, and reports a failure there.
"""

import json
import os
import runpy
import socket
import sys
import threading
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from collab.cluster.engine import reports
from collab.cluster.processes import restore_allocation
from collab.communication.entry import shared_store
from collab.communication.mpi_world import MpiWorld, mpi_world
from collab.communication.torch_backend import backend_on
from collab.communication.traces import collect_trace
from collab.errors import LinkWarning
from collab.files import write_atomically

_MOST_EVENTS = 1_000_000
_until_exit = ExitStack()  # a script's own exit handlers may still use torch.distributed
_NOTHING = (
    "collab: the script made no call of torch.distributed, so each rank ran alone. Some libraries "
    "must be told to train on several CPUs, such as Hugging Face's Trainer by use_cpu=True."
)


def _set_torchruns_variables(this: MpiWorld, store: Any) -> None:
    variables = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), this.rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), this.size),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"), 0),
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": "default",
        "MASTER_ADDR": store.host,
        "MASTER_PORT": store.port,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_RUN_ID": "collab",
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})


def _run_script(this: MpiWorld, plan: dict[str, Any]) -> None:
    sys.argv = plan["command"]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    _set_torchruns_variables(this, store := shared_store())
    _until_exit.enter_context(backend_on(lambda: this.world, store))
    this.world.log.start(capacity=_MOST_EVENTS)
    if this.rank:  # rank 0 speaks for all
        warnings.simplefilter("ignore", LinkWarning)
    with this.world.link(plan["link"]):
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as leaving:
            if leaving.code:
                raise


def _summarise(this: MpiWorld, plan: dict[str, Any]) -> None:
    sys.stdout.flush()
    if (trace := collect_trace(this.world)) is None:
        return
    if plan["trace"]:
        trace.save(plan["trace"])
    print(_NOTHING if trace.table.empty else f"\n{trace.summary()!r}", flush=True)


def _end_with(owner: psutil.Process) -> None:
    """If `collab run` is killed outright, nobody else ends the ranks."""
    while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.5)
    for child in psutil.Process().children(recursive=True):
        child.kill()
    os._exit(1)


def _borrow_output(folder: Path) -> None:
    """Take the stdout and stderr of `collab run` in place of the launcher's pipes."""
    with socket.socket(socket.AF_UNIX) as owner:
        owner.connect(str(folder / "output"))
        for own, lent in enumerate(socket.recv_fds(owner, 1, 2)[1], 1):
            os.dup2(lent, own)
            os.close(lent)


def main(folder: Path) -> None:
    _borrow_output(folder)
    this, plan = mpi_world(), json.loads((folder / "plan.json").read_text())
    restore_allocation()
    threading.Thread(target=_end_with, args=[psutil.Process(plan["owner"])], daemon=True).start()
    for number, part in enumerate([_run_script, _summarise], 1):
        this.begin_cell(number, range(this.size))
        error = None
        try:
            part(this, plan)
        except BaseException as raised:
            error = raised
        if error := this.end_cell(error, "script"):
            report = reports.describe(error, this.rank, ())
            report["status"] = None
            if isinstance(error, SystemExit):  # as from argparse, which has said what is wrong
                report["status"] = error.code
                report["traceback"] = f"at {report['place']}\nSystemExit: {error.code}"
            sys.stdout.flush()
            write_atomically(
                folder / f"{this.rank}.failure", json.dumps(report, default=str).encode()
            )
            threading.Event().wait()  # until `collab run` has heard the others, and ends all
    if this.rank == 0:
        (folder / "done").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
