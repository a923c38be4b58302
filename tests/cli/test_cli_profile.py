"""`collab profile`, and what its settings become. Nothing here starts a cluster."""

import os
import runpy
import stat
from itertools import pairwise
from pathlib import Path

import pytest
from traitlets.config import Config
from typer.testing import CliRunner

from collab.cli import app
from collab.cluster.plugins import job_script
from collab.cluster.remote import slurm
from collab.cluster.remote.nodes import Nodes

SLURM = ("--launcher=slurm", "--interface=ib0")
AWKWARD = 'it\'s $(touch made) `touch made` "x" \\ {y} %j; #é'


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    return tmp_path


def write(*words):
    return CliRunner().invoke(app, ["profile", *words], catch_exceptions=False)


def read(path):
    config = Config()
    runpy.run_path(str(path), {"get_config": lambda: config})
    return config


def test_a_profile_holds_every_value_as_it_was_typed(home):
    result = write(
        "gpus",
        *SLURM,
        *("--partition=a,b", f"--account={AWKWARD}", "--time=1:30:00", "--nodes=2"),
        *("--gpus-per-node=4", "--srun-mpi=pmix_v4", "--module=cuda/12,mpi", "--module=nccl"),
        *(f"--env=NOTE={AWKWARD}=", "--env=EMPTY=", "--option=--qos=debug"),
    )
    assert "ipcluster start --profile gpus -n 8" in result.stdout
    assert "has no interface 'ib0'" in result.stderr
    config = read(home / "profile_gpus/ipcluster_config.py")
    assert config.Cluster.n == 8
    assert Nodes.from_config("slurm", config.CollabNodes) == Nodes(
        "slurm",
        interface="ib0",
        partition="a,b",
        account=AWKWARD,
        time="1:30:00",
        nodes=2,
        gpus_per_node=4,
        srun_mpi="pmix_v4",
        modules=["cuda/12", "mpi", "nccl"],
        env={"NOTE": f"{AWKWARD}=", "EMPTY": ""},
        options=["--qos=debug"],
    )
    lines = (home / "profile_gpus/ipcluster_config.py").read_text().splitlines()
    above = [a for a, line in pairwise(lines) if "CollabNodes." in line]
    assert len(above) == 12 and all(line.startswith("# ") for line in above)


def test_a_profile_is_private_and_encrypted_with_a_new_key_each_time(home):
    write("here")
    assert stat.S_IMODE((home / "profile_here/security").stat().st_mode) == 0o700
    first, second = (read(home / "profile_here/ipcontroller_config.py") for _ in range(2))
    assert first.IPController.enable_curve is True
    assert first.Session.key != second.Session.key


def test_edits_are_replaced_only_by_force_and_then_kept(home):
    path = home / "profile_here/ipcluster_config.py"
    write("here")
    write("here")
    for number, edit in enumerate(["# mine", "# mine too"], 1):
        path.write_text(edit)
        with pytest.raises(FileExistsError, match="--force"):
            write("here")
        assert path.read_text() == edit
        write("here", "--force")
        assert "CollabNodes" in path.read_text()
        assert path.with_suffix(f".py.{number}.bak").read_text() == edit


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--hosts=a,b"], "cannot reach a controller on loopback"),
        (["--hosts=a,b", "--interface=127.0.0.2"], "cannot reach a controller on loopback"),
        (["--launcher=slurm"], "--interface"),
        (["--launcher=slurm", "--interface=lo", "--nodes=2"], "on loopback"),
        (["--interface=*"], "every network"),
        (["--interface=0.0.0.0"], "every network"),
        (["--launcher=pbs"], "mpi or slurm"),
        (["--partition=gpu"], "partition is for the launcher slurm"),
        ([*SLURM, "--hosts=a"], "hosts is for the launcher mpi"),
        ([*SLURM, "--time=1h"], "time must be like"),
        ([*SLURM, "--nodes=0"], "from 1 up"),
        ([*SLURM, "--account=a\n#SBATCH --nodes=9"], "on one line"),
        (["--interface=ib0", "--hosts=a,-oProxyCommand=x"], "not a host's name"),
        (["--interface=ib0", "--hosts=a,,b"], "on one line"),
        (["--interface=ib0", "--hosts=a,a"], "twice"),
        (["--env=A"], "NAME=VALUE"),
        (["--env=A;B=1"], "environment variable"),
        (["--module=--force"], "name of a module"),
    ],
)
def test_settings_that_cannot_work_write_nothing(home, words, message):
    with pytest.raises(ValueError, match=message):
        write("bad", *words)
    assert not list(home.iterdir())


@pytest.mark.parametrize("name", ["../up", "a b", "", "x\n"])
def test_a_name_stays_inside_the_ipython_folder(name):
    with pytest.raises(ValueError, match="a profile's name"):
        write(name)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"version": 2}, "upgrade collab"),
        ({"host": ["a"]}, "has no host; it has interface, hosts"),
        ({"hosts": "a,b"}, "hosts must be a list"),
        ({"gpus_per_node": "4"}, "whole number"),
        ({"env": {"A": 1}}, "text on one line"),
    ],
)
def test_an_edited_profile_is_checked_too(section, message):
    with pytest.raises(ValueError, match=message):
        Nodes.from_config("mpi", section)


def test_the_job_script_hands_values_on_untouched(tmp_path, run_job, monkeypatch):
    program = tmp_path / "the python"
    program.write_text('#!/bin/sh\nprintf "%s\\n" "$NOTE" "$4"\n')
    program.chmod(0o755)
    monkeypatch.setattr("collab.cluster.plugins.PYTHON", (str(program), "-P"))
    script = job_script(Nodes("mpi", modules=[AWKWARD], env={"NOTE": AWKWARD}), Path(AWKWARD))
    site = {"BASH_FUNC_module%%": '() { printf "%s\\n" "$@"; }', "PATH": os.environ["PATH"]}
    job = run_job(["bash", "-c", script], cwd=tmp_path, env=site)
    assert job.stdout.splitlines() == ["load", AWKWARD, AWKWARD, AWKWARD]
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("settings", "n", "expected"),
    [
        ({"gpus_per_node": 4}, 8, "--nodes=2 --ntasks-per-node=4 --gres=gpu:4"),
        ({"gpus_per_node": 4}, 2, "--nodes=1 --ntasks-per-node=2 --gres=gpu:2"),
        ({"gpus_per_node": 4, "nodes": 2}, 4, "--nodes=2 --ntasks-per-node=2 --gres=gpu:2"),
        ({"gpus_per_node": 1, "nodes": 1}, 4, "--nodes=1 --ntasks-per-node=4 --gres=gpu:1"),
        ({"nodes": 4}, 2, "--nodes=2 --ntasks-per-node=1"),
        ({"interface": "lo"}, 4, "--nodes=1 --ntasks-per-node=4"),
        ({}, 4, ""),
    ],
)
def test_a_job_asks_for_no_more_than_its_ranks_use(settings, n, expected):
    nodes = Nodes("slurm", **{"interface": "ib0", **settings})
    arguments = slurm.sbatch_arguments(nodes, n, Path("/100%j/log"))
    assert " ".join(arguments[arguments.index(f"--ntasks={n}") + 1 :]) == expected
    assert "--output=/100%%j/log" in arguments


def test_ranks_on_several_nodes_may_not_outnumber_the_gpus():
    with pytest.raises(ValueError, match="start 4 at most"):
        Nodes("slurm", interface="ib0", nodes=2, gpus_per_node=2).node_count(5)
