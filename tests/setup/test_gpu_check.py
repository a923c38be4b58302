"""The simulated GPU can fail, and `make gpu-check` says when it has."""

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import simulated_gpu

from collab.communication.device import hardware

ROOT = Path(__file__).parents[2]
CHECK = [sys.executable, ROOT / "scripts/gpu_check.py"]
on_the_simulation = pytest.mark.skipif(not simulated_gpu.is_on(), reason="needs --simulated-gpu")

# A file of the package, the words to take out of it, and the test that must notice.
SABOTAGE = {
    "a stream wait": (
        "communication/call/streams.py",
        ("device.follow(mark, self.stream)", "pass"),
        "communication/test_gpu_paths.py::test_a_call_waits_for_the_stream_that_fills_its_input",
    ),
    "a staging copy": (
        "communication/call/streams.py",
        ("device.start_upload(pinned, plan.recv)", "pass"),
        "communication/test_gpu_paths.py::test_a_call_waits_for_the_stream_that_fills_its_input",
    ),
    "a kernel's tail": (
        "compression/_kernels/onebit/common.cuh",
        ("if (i < count) to[i]", "if (count == 4) to[i]"),
        "compression/test_onebit.py",
    ),
}


@pytest.mark.gpu
@on_the_simulation
@pytest.mark.parametrize("what", SABOTAGE)
def test_a_test_goes_red_without(what, tmp_path, run_job):
    file, (old, new), test = SABOTAGE[what]
    package = shutil.copytree(ROOT / "collab", tmp_path / "collab")
    source = (package / file).read_text()
    assert source.count(old) == 1
    (package / file).write_text(source.replace(old, new))
    paths = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-xq", "-p", "no:cacheprovider"]
    done = run_job(
        [*command, f"{ROOT}/tests/{test}"], cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}
    )
    assert "1 failed" in done.stdout and "AssertionError" in done.stdout, done.stdout


@pytest.mark.gpu
@on_the_simulation
def test_parts_that_are_run_alone_share_one_report_with_no_simulated_figure(tmp_path, run_job):
    for part in ("ring", "benchmarks"):
        done = run_job([*CHECK, "--simulated-gpu", "--out", tmp_path, part])
        report = (tmp_path / "simulated/report.md").read_text()
        assert done.returncode == 0, report
    assert "- ring: passed\n- calls: not run\n" in report and "- benchmarks: passed\n" in report
    assert "median" not in report


def test_a_command_that_fails_or_hangs_is_reported_and_ended(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import gpu_check

    hang = """-c 'import os; os.system("sleep 600 & echo $!; wait")'"""
    monkeypatch.setattr(gpu_check, "PARTS", {"bad": ["-c pass", "-c 1/0"], "stuck": [hang]})
    section = gpu_check.run_part("bad", tmp_path, simulated=False)
    assert section.startswith("## bad: FAILED") and "ZeroDivisionError" in section
    monkeypatch.setattr(gpu_check, "SECONDS", 3)
    section = gpu_check.run_part("stuck", tmp_path, simulated=False)
    assert section.startswith("## stuck: OUT OF TIME")
    with suppress(psutil.NoSuchProcess):  # raises if the grandchild outlives it
        psutil.Process(int(re.search(r"text\n(\d+)", section)[1])).wait(30)


@pytest.mark.skipif(not hardware.why_no_gpu(), reason="there is a GPU")
def test_without_a_gpu_nothing_is_reported(tmp_path, run_job):
    done = run_job([*CHECK, "--out", tmp_path])
    assert done.returncode == 1 and hardware.why_no_gpu() in done.stderr
    assert not list(tmp_path.iterdir())
