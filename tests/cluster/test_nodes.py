"""Profiles at work: a notebook on one host, and ranks on two, under mpiexec and under Slurm."""

import json
import re
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import pytest
from hosts import Hosts, eventually, why_not
from kernel import Kernel

from collab.cluster.launcher import find_launcher, find_library

pytestmark = [pytest.mark.slow, pytest.mark.nodes, pytest.mark.timeout(240)]
IPCLUSTER = (sys.executable, "-m", "ipyparallel.cluster")
# Both hosts have one kernel, which UCX would take for a reason to use shared memory.
OVER_TCP = ("--env=UCX_TLS=self,tcp", "--env=UCX_NET_DEVICES=wire")
OPEN_MPI = ("--env=OMPI_MCA_btl_tcp_if_include=wire", "--env=OMPI_MCA_oob_tcp_if_include=wire")
REMOTE_SHELL_VARIABLES = ("HYDRA_LAUNCHER_EXEC", "OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent")
SUM = "cluster.run(lambda comm: comm.allreduce(comm.rank + 1))"
CRASH = "%%px\nimport os\nif comm.rank == comm.size - 1: os._exit(3)\ncomm.barrier()"
THROUGH_TORCH = """
def total(comm):
    import torch
    collab.init_torch()
    torch.distributed.all_reduce(x := torch.tensor(comm.rank + 1.0))
    return x.item()
cluster.run(total)
"""
LESSON = Path(__file__).parents[2] / "notebooks/01-ranks-and-collectives.ipynb"
RUN_LESSON = "import sys, nbclient, nbformat; nbclient.execute(nbformat.read(sys.argv[1], 4))"
AWKWARD = 'it\'s $(a) `b` "c" %j; d'


@pytest.fixture(scope="module")
def hosts():
    if reason := why_not("ps", "ss"):
        pytest.skip(reason)
    folder = Path(tempfile.mkdtemp(prefix="hosts-"))  # short, since Unix sockets go there
    hosts = Hosts(folder)
    yield hosts
    hosts.close()
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def slurm(hosts):
    if reason := why_not("slurmctld", "slurmd", "sbatch"):
        pytest.skip(reason)
    hosts.start_slurm()
    if find_library().vendor == "Open MPI" and "pmix" not in hosts.run("srun", "--mpi=list").stdout:
        pytest.skip("Open MPI needs a Slurm with PMIx (Debian's libpmix-dev)")


@pytest.fixture
def notebook(hosts):
    """A new kernel on node-a. When it is killed, nothing of its cluster may remain."""
    kernel = Kernel(hosts.folder, hosts.on_a, **hosts.environment)
    kernel.value("import collab, os")
    yield kernel
    kernel.close()
    eventually(lambda: not hosts.cluster_processes())


def write_profile(hosts, name, *options):
    command = (sys.executable, "-m", "collab.cli", "profile", name)
    hosts.run(*command, *options, *OVER_TCP, *OPEN_MPI)
    return hosts.profile_folder(name)


def table_of(notebook):
    shown = notebook.run("cluster").outputs[0]
    assert shown["text/html"].count("<tr>") == len(shown["text/plain"].splitlines()) - 1
    return [line.split() for line in shown["text/plain"].splitlines()[1:]]


def test_two_hosts_under_mpiexec_recover_from_a_mistake_a_crash_and_a_cut_wire(hosts, notebook):
    shells = [f"--env={name}={hosts.remote_shell}" for name in REMOTE_SHELL_VARIABLES]
    profile = write_profile(hosts, "pair", "--hosts=node-a,node-b", "--interface=wire", *shells)
    with (profile / "ipcontroller_config.py").open("a") as config:
        config.write("c.HeartMonitor.max_heartmonitor_misses = 10\n")
    notebook.value("os.environ['COLLAB_PROFILE'] = 'pair'\ncluster = collab.start(2)")
    assert table_of(notebook) == [
        ["rank", "host", "device", "transport"],
        ["0", "node-a", "cpu", "MPI"],
        ["1", "node-b", "cpu", "MPI"],
    ]
    running = "\n".join(hosts.cluster_processes())  # which the fixture expects to be gone
    for program in ("ipyparallel.cluster", "local.controller", "remote.job", "cluster.engine"):
        assert program in running
    before = hosts.bytes_on_the_wire()
    assert notebook.run("%%px\nx = comm.allreduce(comm.xp.ones(1 << 20))\nx.min().item()").text == (
        "[ranks 0, 1] 2.0\n"
    )
    assert hosts.bytes_on_the_wire() - before >= 2 * 8 << 20

    assert notebook.value(THROUGH_TORCH) == [3.0, 3.0]

    error = notebook.run("%%px\nif comm.rank == 1: 1 / 0\ncomm.barrier()").error
    assert "rank 1" in error and "ZeroDivisionError" in error
    assert notebook.run("%%px\ncomm.allreduce(x.size)").text == f"[ranks 0, 1] {2 << 20}\n"

    error = notebook.run(CRASH).error
    assert "ClusterLost: rank 1 died: it exited with status 3" in error, error
    assert "cluster.restart()" in error
    assert notebook.value(f"cluster.restart()\n{SUM}") == [3, 3]
    assert "'x' is not defined" in notebook.run("cluster.pull('x')").error

    hosts.set_wire("down")
    try:
        error = notebook.run(SUM).error
    finally:
        hosts.set_wire("up")
    assert "ClusterLost" in error and "lost rank 1 on node-b" in error
    assert notebook.value(f"cluster.restart()\n{SUM}") == [3, 3]


def test_plain_ipcluster_under_slurm_is_private_and_outlives_its_notebooks(hosts, slurm, notebook):
    profile = write_profile(
        hosts,
        "gpus",
        *("--launcher=slurm", "--interface=wire", "--partition=gpu", "--time=20"),
        *("--nodes=2", "--gpus-per-node=2", "--account=a course", f"--env=NOTE={AWKWARD}"),
    )
    hosts.run(*IPCLUSTER, "start", "--profile", "gpus", "-n", "4", "--daemonize")
    try:
        (job,) = hosts.jobs()
        asked = hosts.run("squeue", "--noheader", "--format=%P|%a|%l|%D|%b").stdout
        assert re.fullmatch(r"gpu\|a course\|20:00\|2\|(gres[:/])?gpu:2\n", asked)

        cell = notebook.run("cluster = collab.connect(profile='gpus', timeout=70)")
        assert not cell.error, cell.error
        assert "the profile has GPUs, but the ranks use the CPU" in cell.text
        assert [row[1] for row in table_of(notebook)[1:]] == ["node-a"] * 2 + ["node-b"] * 2
        seen = "os.environ['CUDA_VISIBLE_DEVICES'], os.environ['NOTE'], comm.allreduce(1)"
        assert notebook.value(f"cluster.run(lambda comm: ({seen}))") == [("0,1", AWKWARD, 4)] * 4

        assert stat.S_IMODE((profile / "security").stat().st_mode) == 0o700
        keys = profile / "security" / "ipcontroller-engine.json"
        assert stat.S_IMODE(keys.stat().st_mode) == 0o600
        connection = json.loads(keys.read_text())
        assert connection["interface"] == "tcp://10.77.0.1"
        assert connection["key"] and connection["curve_serverkey"]
        everything = notebook.value("cluster.run(lambda comm: repr(dict(os.environ)))[3]")
        assert connection["key"] not in everything
        assert notebook.value(GREETING.format(**connection)) == "CURVE"
        listening = hosts.run("ss", "--no-header", "-ltnp").stdout.splitlines()
        pids = hosts.run("pgrep", "-f", "collab.cluster.local.controller").stdout.split()
        own = [line for line in listening if any(f"pid={pid}," in line for pid in pids)]
        addresses = {line.split()[3].rpartition(":")[0] for line in own}
        assert addresses == {"10.77.0.1", "127.0.0.1"}

        # A lesson's first cell finds these ranks, and its last leaves them.
        notebook.value("cluster.push(kept=7)\ncluster.stop()")
        cell = notebook.run("os.environ['COLLAB_PROFILE'] = 'gpus'\ncluster = collab.start(3)")
        assert "Using the 4 ranks that run in profile gpus, instead of 3" in cell.text
        assert notebook.value("cluster.pull('kept')") == [7] * 4

        names = "cluster.run(lambda comm: len(collab.cluster.shipping.namespace()))[3]"
        before = notebook.value(names)
        hosts.run("env", "COLLAB_PROFILE=gpus", sys.executable, "-c", RUN_LESSON, LESSON)
        assert notebook.value(names) > before

        error = notebook.run(CRASH).error
        assert "ClusterLost" in error and "node-b: task 3" in error, error
        assert notebook.value(f"cluster.restart()\n{SUM}") == [10] * 4
        assert hosts.jobs() == {job: "RUNNING"}  # the same job: no second wait in the queue
    finally:
        hosts.run(*IPCLUSTER, "stop", "--profile", "gpus")
    eventually(lambda: not hosts.jobs())
    assert f"Slurm job {job}: CANCELLED" in notebook.run(SUM).error
    assert list((profile / "security").iterdir()) == []


# A ZeroMQ server names its security mechanism in its greeting.
GREETING = """
import socket
with socket.create_connection(("10.77.0.1", {registration})) as peer:
    peer.sendall(b"\\xff" + bytes(8) + b"\\x7f\\x03\\x00")
    mechanism = peer.makefile("rb").read(32)[12:].rstrip(b"\\0").decode()
mechanism
"""


@pytest.mark.parametrize("ending", ["stop button", "killed kernel"])
def test_a_queued_job_shows_its_state_and_is_cancelled(hosts, slurm, notebook, ending):
    write_profile(hosts, "queue", "--launcher=slurm", "--interface=wire", "--partition=closed")
    shown = "PENDING (PartitionDown)"
    if ending == "stop button":
        pid = notebook.value("os.getpid()")
        cell = notebook.run(
            "collab.start(2, profile='queue')", shown, lambda: hosts.run("kill", "-INT", pid)
        )
        assert "KeyboardInterrupt" in cell.error
        assert hosts.jobs() == {}
    else:
        pid = notebook.value("os.getpid()")
        notebook.client.execute("collab.start(2, profile='queue')")
        eventually(lambda: list(hosts.jobs().values()) == ["PENDING"])
        hosts.run("kill", "-KILL", pid)
        eventually(lambda: not hosts.jobs())


def test_engines_that_cannot_reach_the_controller_are_listed(hosts, slurm, notebook):
    profile = write_profile(hosts, "astray", "--launcher=slurm", "--interface=island", "--nodes=2")
    hosts.run(*IPCLUSTER, "start", "--profile", "astray", "-n", "2", "--daemonize")
    try:
        eventually(lambda: [p for p in profile.glob("*/*/rank-0") if "registered" in p.read_text()])
        error = notebook.run("collab.connect('astray', timeout=4)").error
    finally:
        hosts.run(*IPCLUSTER, "stop", "--profile", "astray")
    assert "1 of 2 engines answered" in error
    assert "rank 1: runs on node-b, but has not reached the controller at 10.88.0.1" in error
    eventually(lambda: not hosts.jobs())


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--partition=nowhere", ["Slurm refused the job", "invalid partition"]),
        ("--srun-mpi=none", ["did not find each other", "srun_mpi"]),
    ],
)
def test_a_job_that_cannot_work_says_why(hosts, slurm, notebook, option, words):
    write_profile(hosts, "wrong", "--launcher=slurm", "--interface=wire", "--force", option)
    notebook.value("os.environ['SBATCH_ERROR'] = os.environ['SRUN_ERROR'] = 'elsewhere.log'")
    error = notebook.run("collab.start(2, profile='wrong')").error
    assert all(word in error for word in words), error
    eventually(lambda: not hosts.jobs())


def test_a_silent_squeue_does_not_use_up_the_timeout(hosts, slurm, notebook, tmp_path):
    write_profile(hosts, "silent", "--launcher=slurm", "--interface=wire", "--partition=closed")
    (tmp_path / "squeue").write_text("#!/bin/sh\necho 'Socket timed out' >&2\nexit 1\n")
    (tmp_path / "squeue").chmod(0o755)
    pid = notebook.value(f"os.environ['PATH'] = '{tmp_path}:' + os.environ['PATH']\nos.getpid()")
    cell = notebook.run(
        "collab.start(2, profile='silent', timeout=3)",
        "squeue does not answer",
        lambda: hosts.run("sh", "-c", f"sleep 6; kill -INT {pid}"),
    )
    assert "KeyboardInterrupt" in cell.error and "Timed out" not in cell.error
    eventually(lambda: not hosts.jobs())


IN_AN_ALLOCATION = """
import collab, os, socket
with collab.start(4, "cpu", timeout=40) as cluster:
    print(set(cluster.run(lambda comm: (socket.gethostname(), os.environ["SLURM_JOB_NODELIST"]))))
"""


def test_a_local_start_inside_an_allocation_stays_on_its_node(hosts, slurm):
    launcher = find_launcher(several_hosts=True).path  # the one that knows Slurm
    allocation = ("salloc", "--nodes=2", "--ntasks-per-node=2", "env", f"COLLAB_MPIEXEC={launcher}")
    done = hosts.run(*allocation, sys.executable, "-c", IN_AN_ALLOCATION)
    assert done.stdout == "{('node-a', 'node-a,node-b')}\n"


# What MPICH sends now and then by accident, here on the first start only.
OVERLONG_REQUEST = """
import os, pathlib, time
once = pathlib.Path(__file__).with_name("sent")
if os.environ.get("PMI_RANK") == "0" and not once.exists():
    once.touch()
    pmi = int(os.environ["PMI_FD"])
    os.write(pmi, b"cmd=init pmi_version=1 pmi_subversion=1\\n")
    os.read(pmi, 1024)
    os.write(pmi, b"cmd=put kvsname=1.0 key=k value=" + b"5A" * 510 + b"\\n")
    time.sleep(600)
"""


def test_a_start_that_slurm_cannot_follow_is_tried_again(hosts, slurm, notebook, tmp_path):
    if find_library().vendor != "MPICH":
        pytest.skip("only MPICH speaks this protocol")
    (tmp_path / "sitecustomize.py").write_text(OVERLONG_REQUEST)
    write_profile(hosts, "again", "--launcher=slurm", "--interface=wire")
    notebook.value(f"os.environ['PYTHONPATH'] = {str(tmp_path)!r}")
    assert notebook.value(f"cluster = collab.start(2, profile='again', timeout=70)\n{SUM}") == [
        3,
        3,
    ]
    assert (tmp_path / "sent").exists()
