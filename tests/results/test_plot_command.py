import os
import subprocess
import sys
from pathlib import Path

import made_up
import pytest
from typer.testing import CliRunner

from collab.cli import app

DATA = Path(__file__).parent / "data"
LOGS = [DATA / f"{name}.log" for name in ("nccl_all_reduce", "osu_allreduce", "deepspeed_summary")]


def test_results_and_logs_share_a_plot_with_no_mpi(tmp_path):
    saved = made_up.bandwidth().save(tmp_path / "laptop")
    options = ["-o", tmp_path / "out.svg", "--collective", "all_reduce", "--ranks", "16", "--model"]
    command = [sys.executable, "-m", "collab.cli", "plot", saved, *LOGS, *options]
    environment = os.environ | {"MPI4PY_LIBMPI": str(tmp_path / "no-such-libmpi.so")}
    subprocess.run(command, env=environment, check=True)
    svg = (tmp_path / "out.svg").read_text()
    for words in ("Laptop CPU, fp32", "Example GPU, nccl-tests, 4 ranks", "OSU, 16 ranks"):
        assert words in svg
    assert "allgather" not in svg


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([LOGS[1]], "does not say how many ranks took part; pass --ranks"),
        ([LOGS[0], "--collective", "broadcast"], "no row has collective='broadcast'"),
        ([LOGS[0], "--errors"], "--errors does not apply to a bandwidth result"),
        ([LOGS[0], DATA / "format_1.json"], "cannot be combined"),
        ([*LOGS, "--label", "one"], "one --label for each file"),
        ([LOGS[0], "--style", "poster"], "style must be one of"),
        ([LOGS[0], "-o", "plot.jpg"], "plot.jpg must end in"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tmp_path, arguments, message):
    outcome = CliRunner().invoke(app, ["plot", *map(str, arguments), "-o", f"{tmp_path}/out.png"])
    assert isinstance(outcome.exception, ValueError) and message in str(outcome.exception)
    assert not list(tmp_path.iterdir())


def test_one_command_writes_several_formats_and_their_words(tmp_path):
    trace = made_up.trace()
    saved, svg, table = trace.save(tmp_path / "trace.json"), tmp_path / "a.svg", tmp_path / "a.csv"
    options = ["--style", "dark", "--view", "traffic", "--no-footnote", "--caption", "--alt-text"]
    options += ["--title", "Mine"]
    outcome = CliRunner().invoke(
        app, ["plot", *map(str, [saved, "-o", svg, "-o", table]), *options]
    )
    words = [
        trace.caption(view="traffic", title="Mine"),
        trace.alt_text(view="traffic", title="Mine"),
    ]
    assert outcome.stdout.splitlines() == [str(svg), str(table), *words]
    same = trace.export(tmp_path / "b.svg", "dark", view="traffic", title="Mine", footnote=False)
    assert svg.read_bytes() == same.read_bytes()
    assert table.read_text().count("allreduce") == 12


def test_the_collective_that_is_given_comes_before_a_file_name(tmp_path):
    log = tmp_path / "allgather.out"
    log.write_text("# Size Avg Latency(us)\n4 5.00\n")
    for options, collective in (([], "allgather"), (["--collective", "alltoall"], "alltoall")):
        CliRunner().invoke(app, ["plot", str(log), "-n", "2", "-o", f"{log}.csv", *options])
        assert f'"{collective}"' in Path(f"{log}.csv").read_text()
