"""Slurm's commands. Values go to them as arguments, so no shell or #SBATCH parser sees any."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from collab.cluster.remote.nodes import Nodes
from collab.errors import ClusterError

_WAITING = (
    *("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"),
    *("STOPPED", "SUSPENDED"),
)
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT", "GONE"),
)
# What says where Slurm is. Its other variables describe a job that the notebook itself runs in.
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# The user's defaults that would have sbatch wait, start several jobs, or take srun's words away.
_DISTURBING = ("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SRUN_OUTPUT", "SRUN_ERROR")
_ASKS_FOR_GPUS = re.compile(r"-G|--gpus\b|--(gres|tres-per-task)=(.*[,/:])?gpu\b")
_GPU_DEFAULTS = (
    *("SBATCH_GRES", "SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_SOCKET"),
    "SBATCH_GPUS_PER_TASK",
)
_TIME_TO_ANSWER = 60


def title(job: str) -> str:
    """A job's id is what `sbatch --parsable` prints: a number, and perhaps `;` and its cluster."""
    return "Slurm job " + job.replace(";", " on cluster ")


def _locate(job: str) -> tuple[str, list[str]]:
    """A job's number, and the option that directs a command to its cluster."""
    number, _, cluster = job.partition(";")
    return number, [f"--clusters={cluster}"] if cluster else []


class State(NamedTuple):
    job: str
    name: str
    reason: str = "None"
    start: str = "N/A"

    @property
    def waiting(self) -> bool:
        """A job counts as running while the site's prolog prepares its nodes."""
        return self.name in _WAITING or (self.name, self.reason) == ("RUNNING", "Prolog")

    @property
    def unknown(self) -> bool:
        return self.name == "UNKNOWN"

    @property
    def ended(self) -> bool:
        return self.name in _ENDED

    def __str__(self) -> str:
        text = f"{title(self.job)}: {'squeue does not answer' if self.unknown else self.name}"
        if self.reason != "None":
            text += f" ({self.reason})"
        if self.name in _WAITING and self.start != "N/A":
            text += f", expected to start at {self.start}"
        return text


def sbatch_arguments(nodes: Nodes, n: int, log: Path) -> list[str]:
    count = nodes.node_count(n)
    per_node = -(-n // count) if count else None
    gpus = nodes.gpus_per_node and min(nodes.gpus_per_node, per_node or n)
    extra = _with_gpus(nodes.options, gpus) if gpus else nodes.options
    options = {
        "job-name": "collab",
        "output": str(log).replace("%", "%%"),
        "error": str(log).replace("%", "%%"),  # or SBATCH_ERROR would choose
        "open-mode": "append",
        "export": "ALL",
        "ntasks": n,
        "nodes": count,
        "ntasks-per-node": per_node,
        "cpus-per-task": nodes.cpus_per_rank,
        "partition": nodes.partition,
        "account": nodes.account,
        "time": nodes.time,
    }
    named = [f"--{name}={value}" for name, value in options.items() if value]
    return ["--parsable", "--no-requeue", *named, *extra]


def _with_gpus(options: list[str], count: int) -> list[str]:
    """The user's options and one request for GPUs: Slurm refuses two, or heeds only the last."""
    words: list[str] = []
    for word in options:
        if words and words[-1] in ("--gres", "--tres-per-task"):
            word = f"{words.pop()}={word}"
        words.append(word)
    if any(map(_ASKS_FOR_GPUS.match, words)):
        return words
    # All of a node's ranks see all its GPUs, which NCCL needs to connect them directly.
    others = [word.removeprefix("--gres=") for word in words if word.startswith("--gres=")]
    rest = [word for word in words if not word.startswith("--gres=")]
    return [",".join([f"--gres=gpu:{count}", *others[-1:]]), *rest]


def submit(arguments: list[str], script: Path, environment: dict[str, str]) -> str:
    """Queue the script, and return the new job's id."""
    unwanted = set(_DISTURBING)
    if any(map(_ASKS_FOR_GPUS.match, arguments)):
        unwanted.update(_GPU_DEFAULTS)
    environment = {
        name: value
        for name, value in environment.items()
        if name in _SITE_VARIABLES or not (name.startswith("SLURM_") or name in unwanted)
    }
    done = _run("sbatch", *arguments, str(script), environment=environment)
    if done.returncode or not (found := re.search(r"^\d+(;\S+)?$", done.stdout, re.M)):
        raise ClusterError(f"Slurm refused the job:\n{(done.stderr + done.stdout).strip()}")
    return found[0]


def state(job: str) -> State:
    """UNKNOWN if Slurm does not answer, and GONE once it has forgotten the job."""
    number, cluster = _locate(job)
    question = ("--noheader", "--states=all", f"--jobs={number}", "--format=%T|%r|%S")
    try:
        done = _run("squeue", *cluster, *question, timeout=_TIME_TO_ANSWER)
    except (ClusterError, subprocess.TimeoutExpired):
        return State(job, "UNKNOWN")
    if row := re.search(r"^(\w+)\|(.*)\|(.*)$", done.stdout, re.M):  # below the cluster's name
        return State(job, row[1], row[2], row[3])
    forgotten = not done.returncode or "Invalid job id" in done.stderr
    return State(job, "GONE" if forgotten else "UNKNOWN")


def cancel(job: str) -> None:
    number, cluster = _locate(job)
    done = _run("scancel", *cluster, number)
    if done.returncode and not state(job).ended:
        raise ClusterError(f"{title(job)} is not cancelled: {done.stderr.strip()}")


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
    *command: str, environment: dict[str, str] | None = None, timeout: float | None = None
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
        timeout=timeout,
        start_new_session=True,  # a Ctrl-C in sbatch could lose the number of a job it has queued
    )
