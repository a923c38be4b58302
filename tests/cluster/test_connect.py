"""Profiles that collab did not write, and other ways for `connect` to go wrong. All on loopback."""

import os
import shutil
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name

import psutil
import pytest

import collab
from collab.cluster.launcher import find_launcher
from collab.cluster.notebook.engines.registration import require_one_job
from collab.cluster.remote import profiles
from collab.cluster.remote.nodes import Nodes

IPCLUSTER = [sys.executable, "-m", "ipyparallel.cluster"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    return tmp_path


def own_profile(home, *lines):
    (folder := home / "profile_mine").mkdir()
    (folder / "ipcluster_config.py").write_text("\n".join(["c.Cluster.delay = 0", *lines]))
    (folder / "ipcontroller_config.py").write_text(
        "c.HeartMonitor.period = 300\nc.HeartMonitor.max_heartmonitor_misses = 100"
    )


@contextmanager
def ipcluster(*words):
    environment = find_launcher().environment(2, "cpu")
    with psutil.Popen([*IPCLUSTER, "start", "--quiet", *words], env=environment) as process:
        try:
            yield
        finally:
            descendants = process.children(recursive=True)
            process.terminate()
            psutil.wait_procs([process], 30)
            for each in [process, *descendants]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


@pytest.mark.slow
def test_someones_own_mpi_profile_connects_and_is_left_running(home):
    launcher = find_launcher()
    own_profile(
        home,
        "c.Cluster.engine_launcher_class = 'mpi'",
        f"c.MPILauncher.mpi_cmd = [{launcher.path!r}]",
        f"c.MPILauncher.mpi_args = {launcher.command(2)[3:]!r}",
    )
    with ipcluster("--profile=mine", "--cluster-id=week 3", "-n", "2"):
        with collab.connect("mine", "week 3", replace=True) as cluster:
            assert collab.connect("mine") is cluster
            cluster.push(kept=5)
            with pytest.raises(collab.RankError, match="ZeroDivisionError"):
                cluster.run(lambda comm: comm.allreduce(1 / comm.rank))
            with pytest.raises(collab.ClusterError, match="ipcluster stop --profile mine"):
                cluster.restart()
        with collab.connect(home / "profile_mine") as cluster:
            assert cluster.run(lambda comm, x: comm.allreduce(x), cluster.ref("kept")) == [10, 10]


@pytest.mark.slow
def test_a_profile_written_by_version_0_1_0_still_starts(home):
    (folder := home / "profile_old").mkdir()
    for file in Path(__file__).with_name("profile_version_1").iterdir():
        shutil.copy(file, folder / file.stem)
    with collab.start(2, "cpu", replace=True, profile="old") as cluster:
        assert "profile old" in repr(cluster)
        assert cluster.run(lambda comm: comm.allreduce(comm.rank + 1)) == [3, 3]


@pytest.mark.parametrize("name", ["Controller", "MpiEngines", "SlurmEngines"])
def test_the_launchers_are_where_stored_profiles_name_them(name):
    path = f"collab.cluster.plugins.{name}"
    assert resolve_name(path).entrypoint_name == path


@pytest.mark.slow
def test_engines_without_mpi_are_refused_with_the_remedy(home):
    own_profile(home)
    with pytest.raises(collab.ClusterError, match=r"not started under MPI.*--engines=mpi"):
        collab.start(1, profile="mine", replace=True)
    assert not [
        each for each in psutil.Process().children(True) if "ipyparallel" in str(each.cmdline())
    ]
    assert not list((home / "profile_mine/security").iterdir())


@pytest.mark.slow
def test_an_edit_that_cannot_work_stops_ipcluster_before_anything_starts(home, run_job):
    folder = profiles.write("edited", Nodes("mpi"))
    with (folder / "ipcluster_config.py").open("a") as config:
        config.write("c.CollabNodes.hosts = ['node-a', 'node-b']\n")
    job = run_job([*IPCLUSTER, "start", "--profile=edited"], env=os.environ)
    assert job.returncode == 1
    assert "cannot reach a controller on loopback" in job.stderr
    assert "Traceback" not in job.stderr
    assert not list((folder / "security").iterdir())


@pytest.mark.parametrize(
    ("pairs", "words"),
    [
        ([(0, 1), (0, 1)], "each engine is rank 0 of 1"),
        ([(0, 2), (1, 2), (0, 2)], "several MPI jobs"),
        ([(0, 2), (2, 3)], "several MPI jobs"),
    ],
)
def test_engines_of_different_jobs_are_refused(pairs, words):
    with pytest.raises(collab.ClusterError, match=words):
        require_one_job(pairs)


def test_a_wrong_profile_leaves_the_running_cluster_alone(cluster, home, monkeypatch):
    own_profile(home)
    with pytest.raises(collab.ClusterError, match=r"no profile 'mien'.* has mine"):
        collab.connect("mien", replace=True)
    with pytest.raises(collab.ClusterError, match="replace=True"):
        collab.start(4, profile="mine")
    with pytest.raises(collab.ClusterError, match="`ipcluster start --profile mine` starts one"):
        collab.connect("mine", replace=True, timeout=0.1)
    for name in ("a", "b"):
        (home / "profile_mine/security").mkdir(exist_ok=True)
        (home / f"profile_mine/security/ipcontroller-{name}-client.json").write_text("{}")
    with pytest.raises(collab.ClusterError, match=r"cluster_id from \['a', 'b'\]"):
        collab.connect("mine", replace=True)
    with pytest.raises(collab.ClusterError, match=r"ipcontroller-a-client\.json cannot be used"):
        collab.connect("mine", "a", replace=True, timeout=0.1)
    monkeypatch.setenv("COLLAB_PROFILE", "mien")
    with pytest.raises(collab.ClusterError, match="no profile 'mien'"):
        collab.start(4, replace=True)
    assert collab.start(4, "cpu", profile="") is cluster
    assert cluster.run(lambda comm: comm.size) == [4] * 4
