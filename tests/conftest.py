import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest

import collab


def has_gpu():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    from collab.communication.devices import gpu_count

    return gpu_count() > 0 and find_spec("cupy") is not None


def pytest_configure():
    # A shell starts background jobs with SIGINT ignored, and some tests interrupt themselves.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.pop("COLLAB_PROFILE", None)  # or the tests would queue jobs on the user's cluster


def pytest_collection_modifyitems(items):
    # Only one cluster runs at a time, so tests that need the same one run together.
    items.sort(key=lambda item: bool(item.get_closest_marker("gpu")))
    if not has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and CuPy"))


@pytest.fixture(scope="session", autouse=True)
def _the_expected_mpi_and_no_process_left():
    if expected := os.environ.get("COLLAB_EXPECT_MPI"):
        from collab.cluster.launcher import find_library

        assert find_library().vendor == expected
    yield
    if "collab.cluster" in sys.modules and (running := collab.cluster.cluster._current):
        running.stop()
    left = [child.cmdline() for child in psutil.Process().children(recursive=True)]
    assert not [command for command in left if command and "resource_tracker" not in command[-1]]


@pytest.fixture
def cluster():
    """Four ranks on the CPU, kept from test to test."""
    return collab.start(4, "cpu", replace=True)


@pytest.fixture
def gpu_cluster():
    return collab.start(2, "cuda", replace=True)


@pytest.fixture
def on_ranks(cluster):
    """Run `fn(comm, ...)` on a communicator of the first `n` ranks."""

    def on_first(comm, n, fn, args, kwargs):
        group = comm if n == comm.size else comm.subgroup(range(n))
        return None if group is None else fn(group, *args, **kwargs)

    return lambda n, fn, /, *args, **kwargs: cluster.run(on_first, n, fn, args, kwargs)[:n]


@pytest.fixture
def run_job():
    """Run a command to its end, and end its descendants too if it overstays."""

    def run(command, timeout=90, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with psutil.Popen(command, stdin=subprocess.DEVNULL, **pipes, **options) as job:
            try:
                stdout, stderr = job.communicate(timeout=timeout)
            except BaseException:
                for process in [*job.children(recursive=True), job]:
                    process.kill()
                raise
        return subprocess.CompletedProcess(command, job.returncode, stdout, stderr)

    return run


@pytest.fixture
def only_loopback(run_job):
    """The words before a command that give it a network of its own, with only loopback."""
    words = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or run_job([*words, "true"]).returncode:
        pytest.skip("needs a network namespace")
    return words


@pytest.fixture
def wait_for_jupyter():
    """What a server says of itself, once it listens: it writes that a moment earlier."""

    def wait(server, runtime):
        while server.poll() is None:
            with suppress(FileNotFoundError, json.JSONDecodeError, ConnectionRefusedError):
                about = json.loads((runtime / f"jpserver-{server.pid}.json").read_text())
                socket.create_connection(("127.0.0.1", about["port"])).close()
                return about
            time.sleep(0.05)
        pytest.fail(f"the server ended with status {server.returncode}")

    return wait


@pytest.fixture
def mpiexec(tmp_path, run_job):
    """Run a script as a plain MPI job, and return the CompletedProcess."""
    from collab.cluster.launcher import find_launcher

    def run(n, script):
        path = tmp_path / "job.py"
        path.write_text(textwrap.dedent(script))
        launcher = find_launcher()
        command = launcher.command(n, sys.executable, str(path))
        return run_job(command, env=launcher.environment(n, "cpu"))

    return run
