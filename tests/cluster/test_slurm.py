"""What is asked of Slurm's commands, where one small Slurm cannot play the part."""

import os
from pathlib import Path

import pytest

from collab.cluster.remote import slurm
from collab.cluster.remote.nodes import Nodes

# Job 7 of cluster `far`. Asked about no cluster, they would find nothing, or another job 7.
COMMANDS = {
    "sbatch": 'env > "$0.env"; echo "7;far"',
    "squeue": 'case "$*" in *--clusters=far*--jobs=7\\ *) echo "CLUSTER: far"; cat "$0.row";; esac',
    "scancel": 'echo "$@" > "$0.words"',
}


@pytest.fixture
def commands(tmp_path, monkeypatch):
    for name, script in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    return tmp_path


def arguments(*options):
    nodes = Nodes("slurm", interface="ib0", gpus_per_node=2, options=list(options))
    return slurm.sbatch_arguments(nodes, 2, Path("/log"))


def test_a_job_on_another_cluster_is_watched_and_cancelled_there(commands):
    job = slurm.submit(arguments(), Path("job.sh"), dict(os.environ))
    (commands / "squeue.row").write_text("PENDING|Priority|N/A\n")
    assert str(slurm.state(job)) == "Slurm job 7 on cluster far: PENDING (Priority)"
    slurm.cancel(job)
    assert (commands / "scancel.words").read_text() == "--clusters=far 7\n"


@pytest.mark.parametrize(("reason", "waiting"), [("Prolog", True), ("None", False)])
def test_a_job_waits_while_its_prolog_runs(commands, reason, waiting):
    (commands / "squeue.row").write_text(f"RUNNING|{reason}|2030-01-01T00:00:00\n")
    assert slurm.state("7;far").waiting is waiting


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gpus-per-node=2", "--gpus-per-node=2"),
        ("--gpus-per-task 1", "--gpus-per-task 1"),
        ("--gpus=a100:2", "--gpus=a100:2"),
        ("-G2", "-G2"),
        ("--gres gpu:a100:2", "--gres=gpu:a100:2"),
        ("--gres=tmp:9,gpu:1", "--gres=tmp:9,gpu:1"),
        ("--tres-per-task=gres/gpu=1", "--tres-per-task=gres/gpu=1"),
        ("--gres=tmp:9", "--gres=gpu:2,tmp:9"),
        ("--gpu-bind=none", "--gres=gpu:2 --gpu-bind=none"),
    ],
)
def test_gpus_are_asked_for_once(options, expected):
    assert " ".join(arguments(*options.split())).partition("--ntasks-per-node=2 ")[2] == expected


def test_the_users_defaults_that_would_break_the_job_are_left_out(commands):
    names = ("SBATCH_WAIT", "SBATCH_GPUS_PER_NODE", "SRUN_ERROR", "SBATCH_QOS")
    path = os.environ["PATH"]
    slurm.submit(arguments(), Path("job.sh"), dict.fromkeys(names, "1") | {"PATH": path})
    passed_on = (commands / "sbatch.env").read_text()
    assert [name for name in names if f"{name}=" in passed_on] == ["SBATCH_QOS"]
