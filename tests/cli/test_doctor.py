import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest

doctor = import_module("collab.cli.doctor")  # the package's own `doctor` is the command
DOCTOR = [sys.executable, "-m", "collab.cli", "doctor"]


@pytest.mark.slow
def test_a_working_machine_passes(run_job):
    job = run_job(DOCTOR)
    assert job.returncode == 0, job.stdout + job.stderr
    subjects = {line[5:20].strip() for line in job.stdout.splitlines()}
    assert subjects >= {"/dev/shm", "GPUs", "torch", "MPI library", "launcher", "CUDA-aware MPI"}
    assert "1 + 2 = 3 on two ranks, over mpi" in job.stdout


@pytest.mark.parametrize("file", ["collab.py", "torch.py", "numpy/__init__.py", "week1/torch.py"])
def test_a_file_that_hides_a_library_is_named(monkeypatch, tmp_path, file):
    for name in (file, "week1/lesson.ipynb", "train.py", "random.py", "pandas/data.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    failure, note = sorted(doctor.own_files())
    assert (failure.status, note.status) == ("FAIL", "note")
    assert f"loads {file.removesuffix('/__init__.py')}," in failure.detail
    assert "random.py" in note.detail


def test_a_students_torch_is_not_run(run_job, tmp_path):
    (tmp_path / "torch.py").write_text("print('homework')")
    job = run_job(DOCTOR, cwd=tmp_path)
    assert (job.returncode, job.stderr) == (1, "")
    assert "my_torch.py" in job.stdout and "homework" not in job.stdout


def test_the_checkout_hides_nothing(monkeypatch):
    monkeypatch.chdir(Path(doctor.__file__).parents[2])
    assert [finding.status for finding in doctor.own_files()] == ["ok"]


def test_a_missing_library_has_a_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "libmpi.so"))
    (finding,) = doctor.ranks()
    assert (finding.status, finding.subject) == ("FAIL", "MPI library")
    assert "pip install '.[mpi]'" in finding.detail


def test_a_missing_launcher_has_a_remedy(monkeypatch):
    monkeypatch.setenv("COLLAB_MPIEXEC", "no-such-launcher")
    library, launcher = doctor.ranks()
    assert (library.status, launcher.status) == ("ok", "FAIL")
    assert "no-such-launcher" in launcher.detail
    assert "a launcher and a library from one MPI" in launcher.remedy


def test_too_little_shared_memory_has_a_remedy(monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "_ENOUGH_SHARED_MEMORY", 2 * shutil.disk_usage(tmp_path).total)
    (finding,) = doctor.shared_memory(tmp_path)
    assert finding.status == "FAIL"
    assert "--shm-size" in finding.remedy


@pytest.mark.parametrize(
    ("gpus", "cuda", "cupys", "remedy"),
    [
        (0, None, [], None),
        (1, "13.0", ["cupy-cuda13x"], None),
        (1, None, ["cupy-cuda13x"], "a CUDA build of torch"),
        (2, "12.8", [], "'.[cuda12]'"),
        (1, "13.0", ["cupy-cuda12x"], "pip uninstall cupy-cuda12x"),
        (1, "13.0", ["cupy-cuda12x", "cupy-cuda13x"], "'.[cuda13]'"),
    ],
)
def test_the_cuda_builds_must_agree(gpus, cuda, cupys, remedy):
    failures = [f for f in doctor.cuda_builds(gpus, "2.13", cuda, cupys) if f.status == "FAIL"]
    assert [remedy in failure.remedy for failure in failures] == ([True] if remedy else [])
