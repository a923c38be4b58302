import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import simulated_gpu

import collab
from collab.communication.device import hardware


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-gpu", action="store_true", help="run the gpu tests on tests/simulated_gpu"
    )


def pytest_configure(config):
    if config.getoption("--simulated-gpu") and not simulated_gpu.is_on():
        os.environ.update(simulated_gpu.environment())
        sys.path.insert(0, str(simulated_gpu.SITE))
        simulated_gpu.install()
    # A shell starts background jobs with SIGINT ignored, and some tests interrupt themselves.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.pop("COLLAB_PROFILE", None)  # or the tests would queue jobs on the user's cluster


def pytest_collection_modifyitems(items):
    # Only one cluster runs at a time, so tests that need the same one run together.
    items.sort(key=lambda item: bool(item.get_closest_marker("gpu")))
    no_gpu = hardware.why_no_gpu()
    for item in items:
        for marker in item.iter_markers("gpu"):
            if no_gpu:
                item.add_marker(pytest.mark.skip(reason=f"{no_gpu}; try --simulated-gpu"))
            elif simulated_gpu.is_on() and (what := marker.kwargs.get("needs")):
                item.add_marker(pytest.mark.skip(reason=f"not simulated: {what}"))


@pytest.fixture(scope="session", autouse=True)
def _the_expected_mpi_and_no_process_left():
    if expected := os.environ.get("COLLAB_EXPECT_MPI"):
        from collab.cluster.launcher import find_library

        assert find_library().vendor == expected
    yield
    if (module := sys.modules.get("collab.cluster.notebook.cluster")) and module.current():
        module.current().stop()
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
    """Run a script as a plain MPI job, and return the CompletedProcess.

    A launcher passes output on in pieces, so one rank's can land inside another's words. Each
    rank therefore writes to files of its own, unless `merged` asks for what a user would see.
    """
    from collab.cluster.launcher import find_launcher

    def run(n, script, merged=False):
        path = tmp_path / "job.py"
        path.write_text(textwrap.dedent(script))
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        apart = ["sh", "-c", 'exec "$@" >"$0/$$.stdout" 2>"$0/$$.stderr"', str(folder)]
        launcher = find_launcher()
        command = launcher.command(n, *([] if merged else apart), sys.executable, str(path))
        job = run_job(command, env=launcher.environment(n, "cpu"))
        job.stdout += "".join(file.read_text() for file in sorted(folder.glob("*.stdout")))
        job.stderr += "".join(file.read_text() for file in sorted(folder.glob("*.stderr")))
        return job

    return run
