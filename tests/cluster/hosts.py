"""Two hosts made of namespaces, with a real Slurm, cut off from this machine's network.

    node-a 10.77.0.1 --- wire --- 10.77.0.2 node-b
           10.88.0.1 (island, to which node-b has no route)

They share the file system, as nodes do, but not /dev/shm. Every process is in one PID namespace,
so all end with its first, and the mounts are theirs alone.
"""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

_SET_UP = """
set -e
printf '127.0.0.1 localhost\\n10.77.0.1 node-a\\n10.77.0.2 node-b\\n' > hosts
mount --bind hosts /etc/hosts
mount -t tmpfs shm /dev/shm
mount -t sysfs -o ro sys /sys  # where UCX looks for interfaces
hostname node-a
unshare --net --uts --ipc --mount sh -ec '
    hostname node-b; mount -t tmpfs shm /dev/shm; mount -t sysfs -o ro sys /sys
    echo $$ > b.new; mv b.new b.pid; exec sleep infinity' &
until [ -e b.pid ]; do sleep 0.01; done
b=$(cat b.pid)
ip link add name wire type veth peer name wire netns $b
ip link add name island type veth peer name shore
ip address add 10.77.0.1/24 dev wire
ip address add 10.88.0.1/24 dev island
for name in lo wire island shore; do ip link set dev $name up; done
nsenter -t $b --net sh -ec '
    ip address add 10.77.0.2/24 dev wire; ip link set dev lo up'
echo ready
read -r  # until the tests close this, or die
"""

# As ssh does, this starts with an empty environment and gives its words to a shell.
_REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
shift
exec nsenter -t {b} --net --uts --ipc --mount env -i PATH=/usr/bin:/bin HOME={home} sh -c "$*"
"""

_SLURM_CONF = """
ClusterName=test
SlurmctldHost=node-a
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
TmpFS={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
GresTypes=gpu
NodeName=node-a,node-b CPUs=4 Gres=gpu:2
PartitionName=gpu Nodes=ALL Default=YES State=UP
PartitionName=closed Nodes=ALL State=DOWN
"""
# Slurm hands these out as it would GPUs, which is all that the tests ask of them.
_GRES_CONF = "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n"


def why_not(*programs):
    """The reason that this machine cannot have the hosts, or None."""
    if sys.platform != "linux":
        return "needs Linux's network namespaces"
    if os.geteuid() != 0:
        return "needs root, to make network namespaces"
    if missing := [name for name in ("ip", "unshare", "nsenter", *programs) if not _which(name)]:
        return f"needs {', '.join(missing)}"
    probe = ["unshare", "--net", "--pid", "--fork", "--mount-proc", _which("ip"), "link", "add"]
    done = subprocess.run([*probe, "type", "veth"], capture_output=True, text=True)
    return f"needs namespaces and veth: {done.stderr.strip()}" if done.returncode else None


def _which(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


class Hosts:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
            "IPYTHONDIR": str(folder / "ipython files"),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "TMPDIR": str(folder),
        }
        spaces = ["--net", "--uts", "--ipc", "--pid"]
        self._first = psutil.Popen(
            ["unshare", *spaces, "--fork", "--kill-child", "--mount-proc", "bash", "-c", _SET_UP],
            cwd=folder,
            env=os.environ | self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._first.stdout.readline() == "ready\n"
        first = self._first.children()[0].pid
        self.on_a = ["nsenter", "-t", str(first), *spaces, "--mount", "--wd"]
        b = (folder / "b.pid").read_text().strip()
        self.on_b = [*self.on_a, "nsenter", "-t", b, "--net", "--uts", "--ipc", "--mount"]
        self.remote_shell = folder / "ssh"
        self.remote_shell.write_text(_REMOTE_SHELL.format(b=b, home=shlex.quote(str(folder))))
        self.remote_shell.chmod(0o755)
        self.set_wire("up")

    def set_wire(self, state):
        self.run("ip", "link", "set", "dev", "wire", state, on=self.on_b)
        look = ("cat", "/sys/class/net/wire/operstate")
        for host in (self.on_a, self.on_b) if state == "up" else ():
            eventually(lambda host=host: self.run(*look, on=host).stdout == "up\n")

    def run(self, *command, on=None, check=True):
        done = subprocess.run(
            [*(on or self.on_a), *map(str, command)],
            env=os.environ | self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def start_slurm(self):
        (self.folder / "slurm.conf").write_text(_SLURM_CONF.format(folder=self.folder))
        (self.folder / "gres.conf").write_text(_GRES_CONF)
        # slurmd insists on a version. No plugin uses it, and the hosts' /sys has no cgroups.
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.run("slurmctld")
        self.run("slurmd", "-N", "node-a")
        self.run("slurmd", "-N", "node-b", on=self.on_b)
        states = ("sinfo", "--noheader", "--partition=gpu", "--format=%T %D")
        eventually(lambda: self.run(*states).stdout == "idle 2\n")

    def jobs(self):
        """The number and state of each job that is queued or running."""
        lines = self.run("squeue", "--noheader", "--format=%i %T").stdout.splitlines()
        return dict(map(str.split, lines))

    def cluster_processes(self):
        marks = ("-m collab.cluster.", "-m ipyparallel.")
        commands = self.run("ps", "axww", "-o", "args").stdout.splitlines()
        return [command for command in commands if any(mark in command for mark in marks)]

    def bytes_on_the_wire(self):
        line = next(x for x in self.run("cat", "/proc/net/dev").stdout.split("\n") if "wire:" in x)
        numbers = line.partition(":")[2].split()
        return int(numbers[0]) + int(numbers[8])

    def profile_folder(self, name):
        return Path(self.environment["IPYTHONDIR"]) / f"profile_{name}"

    def close(self):
        self._first.communicate()


def eventually(probe, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return found
