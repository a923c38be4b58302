import sys

import pytest
from typer.testing import CliRunner

import collab
from collab.cli import app
from collab.cluster.launcher import find_launcher

BENCH = (sys.executable, "-m", "collab.cli", "bench", "--seconds", "0.001")


def read(text, tmp_path):
    (tmp_path / "bench.log").write_text(text)
    return collab.read_log(tmp_path / "bench.log").table


@pytest.fixture
def under_mpiexec(run_job):
    launcher = find_launcher()
    environment = launcher.environment(2, "cpu")
    return lambda *words: run_job(launcher.command(2, *BENCH, *words), env=environment)


def test_under_mpiexec_one_table_is_printed_and_saved(under_mpiexec, tmp_path):
    out = tmp_path / "bench.json"
    job = under_mpiexec("all_gather", "-b1K", "-e16K", "-f4", "-m", "fp32,bruck", "-o", str(out))
    assert (job.returncode, job.stderr) == (0, "")
    printed, saved = read(job.stdout, tmp_path), collab.load(out)
    assert list(printed.bytes) == [1024, 4096, 16384] * 2
    assert list(printed.method) == ["fp32"] * 3 + ["bruck"] * 3
    assert {*printed.collective} == {"allgather"} and {*printed.world_size} == {2}
    assert list(printed.seconds) == pytest.approx(list(saved.table.seconds), rel=1e-3)
    assert saved.meta["environment"]["hosts"] == 1


def test_under_mpiexec_a_mistake_is_said_once(under_mpiexec):
    job = under_mpiexec("-e", "1P")
    assert job.returncode and job.stderr.count("keep the sizes under") == 1
    assert "Traceback" not in job.stderr


def test_it_starts_its_own_ranks(run_job, tmp_path):
    job = run_job([*BENCH, "-n2", "-b8", "-e16", "--device", "cpu", "--link", "1 Gbit/s, 2 ms"])
    assert job.returncode == 0, job.stderr
    table = read(job.stdout, tmp_path)
    assert list(table.bytes) == [8, 16] and {*table.link} == {"1 Gbit/s, 2 ms"}


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("-b 1M -e 1K", "-b must be"),
        ("-b 0", "-b must be"),
        ("-f 1", "-f must be above 1"),
        ("-f 1.0001", "larger -f"),
        ("-e lots", "not a size"),
        ("alreduce", "Did you mean 'allreduce'"),
        ("-m rng", "Did you mean 'ring'"),
        ("--link 10G", "bits or bytes"),
        ("-o no/such/folder.json", "cannot write"),
    ],
)
def test_mistakes_are_refused_before_ranks_start(words, complaint, monkeypatch):
    monkeypatch.setenv("COLLAB_PROFILE", "no such profile")  # a start would complain of this
    error = CliRunner().invoke(app, ["bench", *words.split()]).exception
    assert isinstance(error, ValueError) and complaint in str(error)
