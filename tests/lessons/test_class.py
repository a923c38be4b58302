"""What docs/teaching.md promises about a class on one machine."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

# Answers each line with the value of that expression, as a kernel would.
STUDENT = """
import json, os, sys, collab
cluster = collab.start(2, "cpu")
for line in sys.stdin:
    try:
        print(json.dumps(eval(line)), flush=True)
    except Exception as error:
        print(json.dumps(type(error).__name__), flush=True)
"""
SUM = "cluster.run(lambda comm, x: comm.allreduce(x), cluster.ref('x'))"


@contextmanager
def student(uid):
    with tempfile.TemporaryDirectory() as home:
        account = {}
        if uid is not None:
            os.chown(home, uid, uid)
            account = {"user": uid, "group": uid, "extra_groups": []}
        environment = {**os.environ, "HOME": home, "USER": f"student{uid}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", STUDENT]
        with psutil.Popen(command, cwd=home, env=environment, **pipes, **account) as kernel:
            try:
                yield kernel
            except BaseException:
                kernel.kill()
                raise


def ask(kernel, expression):
    print(expression, file=kernel.stdin, flush=True)
    return json.loads(kernel.stdout.readline())


def folders_of(kernel):
    words = [word for child in kernel.children(recursive=True) for word in child.cmdline()]
    return {Path(word.partition("=")[2]) for word in words if word.startswith("--profile-dir=")}


# Hubs differ: some give each student an account, and some run all as one user.
@pytest.mark.parametrize(
    "uids",
    [pytest.param((61001, 61002), marks=linux_only), (None, None)],
    ids=["two accounts", "one account"],
)
def test_two_students_clusters_do_not_collide(uids):
    if uids[0] is not None:
        folders = [*Path(__file__).resolve().parents, *Path(sys.executable).resolve().parents]
        if os.geteuid() != 0 or not all(path.stat().st_mode & 1 for path in folders):
            pytest.skip("needs root, and a checkout and a Python that other users can reach")
    with ExitStack() as stack:
        first, second = (stack.enter_context(student(uid)) for uid in uids)  # at the same moment
        ask(first, "cluster.push(x=1)")
        ask(second, "cluster.push(x=100)")
        assert (ask(first, SUM), ask(second, SUM)) == ([2, 2], [200, 200])

        for kernel, uid in zip((first, second), uids, strict=True):
            (folder,) = folders_of(kernel)
            assert (folder.stat().st_uid, folder.stat().st_mode & 0o077) == (uid or os.getuid(), 0)
        assert folders_of(first) != folders_of(second)

        assert ask(first, "cluster.run(lambda comm: os._exit(1))") == "ClusterLost"
        assert ask(second, SUM) == [200, 200]
        ask(first, "cluster.restart()")
        ask(second, "cluster.stop()")
        assert ask(first, "cluster.run(lambda comm: comm.allreduce(3))") == [6, 6]


# With so few ports, controllers that let go of those they had chosen would take each other's.
CROWDED = """
echo 40000 40399 > /proc/sys/net/ipv4/ip_local_port_range || exit 1
for student in 1 2 3 4; do "$@" & done
wait
"""
ONE_SUM = """
import collab
with collab.start(1, "cpu") as cluster:
    print(cluster.run(lambda comm: comm.allreduce(7))[0], end="")
"""


@linux_only
def test_a_class_that_starts_at_once_does_not_race_for_ports(run_job, only_loopback):
    done = run_job([*only_loopback, "sh", "-c", CROWDED, "sh", sys.executable, "-c", ONE_SUM], 200)
    assert done.stdout == "7777", done.stderr
