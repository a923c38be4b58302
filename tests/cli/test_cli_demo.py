import sys

import pytest

import collab

DEMO = [sys.executable, "-m", "collab.cli", "demo", "--out"]


@pytest.mark.parametrize("out", ["file", "file/below", "taken"])
def test_a_folder_that_cannot_be_written_is_refused_before_starting(run_job, tmp_path, out):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "taken" / "bandwidth.png").mkdir(parents=True)
    done = run_job([*DEMO, tmp_path / out])
    assert done.returncode == 1
    assert done.stderr.startswith("collab: ") and str(tmp_path / out) in done.stderr
    assert len(done.stderr.splitlines()) == 1 and (tmp_path / "file").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_demo_writes_both_pictures_and_both_results(run_job, tmp_path, device):
    out = tmp_path / "new" / "folder"
    done = run_job([*DEMO, out, "--device", device], timeout=280)
    assert done.returncode == 0, done.stderr
    assert "100%" in done.stderr
    assert sorted(done.stdout.split()) == sorted(map(str, out.iterdir()))
    for name in ("convergence", "bandwidth"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert {"fp32", "1bit"} <= set(collab.load(out / f"{name}.json").table["method"])
    transports = set(collab.load(out / "bandwidth.json").table["transport"])
    assert (transports == {"mpi"}) == (device == "cpu")
    end = collab.load(out / "convergence.json").summary()["loss"]
    assert end["1bit"] < 1.05 * end["fp32"] and end["1bit-no-ef"] > 5 * end["fp32"]
