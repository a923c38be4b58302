"""Slurm's commands. Values go to them as arguments, so no shell or #SBATCH parser sees any."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from collab.cluster.nodes import Nodes
from collab.errors import ClusterError

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SUSPENDED")
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT", "GONE"),
)
# What says where Slurm is. Its other variables describe a job that the notebook itself runs in.
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class State(NamedTuple):
    job: str
    name: str
    reason: str = "None"
    start: str = "N/A"

    @property
    def waiting(self) -> bool:
        return self.name in _WAITING

    @property
    def ended(self) -> bool:
        return self.name in _ENDED

    def __str__(self) -> str:
        text = f"Slurm job {self.job}: {self.name}"
        if self.reason != "None":
            text += f" ({self.reason})"
        if self.waiting and self.start != "N/A":
            text += f", expected to start at {self.start}"
        return text


def sbatch_arguments(nodes: Nodes, n: int, log: Path) -> list[str]:
    count = nodes.node_count(n)
    per_node = -(-n // count) if count else None
    gpus = nodes.gpus_per_node and min(nodes.gpus_per_node, per_node or n)
    options = {
        "job-name": "collab",
        "output": str(log).replace("%", "%%"),
        "open-mode": "append",
        "export": "ALL",
        "ntasks": n,
        "nodes": count,
        "ntasks-per-node": per_node,
        "cpus-per-task": nodes.cpus_per_rank,
        # All of a node's ranks see all its GPUs, which NCCL needs to connect them directly.
        "gres": gpus and f"gpu:{gpus}",
        "partition": nodes.partition,
        "account": nodes.account,
        "time": nodes.time,
    }
    named = [f"--{name}={value}" for name, value in options.items() if value]
    return ["--parsable", "--no-requeue", *named, *nodes.options]


def submit(arguments: list[str], script: Path, environment: dict[str, str]) -> str:
    """The new job's number."""
    environment = {
        name: value
        for name, value in environment.items()
        if not name.startswith("SLURM_") or name in _SITE_VARIABLES
    }
    done = _run("sbatch", *arguments, str(script), environment=environment)
    if done.returncode or not (found := re.search(r"^(\d+)(;.*)?$", done.stdout, re.M)):
        raise ClusterError(f"Slurm refused the job:\n{(done.stderr + done.stdout).strip()}")
    return found[1]


def state(job: str) -> State:
    """UNKNOWN if Slurm does not answer, and GONE once it has forgotten the job."""
    try:
        done = _run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T|%r|%S")
    except ClusterError:
        return State(job, "UNKNOWN")
    if done.stdout.count("|") == 2:
        return State(job, *done.stdout.strip().split("|"))
    forgotten = not done.returncode or "Invalid job id" in done.stderr
    return State(job, "GONE" if forgotten else "UNKNOWN")


def cancel(job: str) -> None:
    done = _run("scancel", job)
    if done.returncode and not state(job).ended:
        raise ClusterError(f"job {job} is not cancelled: {done.stderr.strip()}")


class Watch:
    """A job's state, asked for ever more rarely, since one Slurm serves the whole site."""

    def __init__(self, job: str) -> None:
        self._began = self._due = time.monotonic()
        self._state = State(job, "UNKNOWN")

    def state(self) -> State:
        if (now := time.monotonic()) >= self._due:
            self._state = state(self._state.job)
            self._due = now + min(0.5 + (now - self._began) / 10, 30)
        return self._state


def _run(
    *command: str, environment: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    if not shutil.which(command[0]):
        raise ClusterError(f"{command[0]} is not on PATH: run this on a login node of the cluster")
    # The user's defaults for these would hide the job, or have scancel ask a question.
    environment = environment or {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SQUEUE_", "SCANCEL_"))
    }
    return subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,  # a Ctrl-C in sbatch could lose the number of a job it has queued
    )
