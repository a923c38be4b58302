import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
spec = importlib.util.spec_from_file_location("bootstrap", ROOT / "scripts/bootstrap.py")
bootstrap = importlib.util.module_from_spec(spec)
spec.loader.exec_module(bootstrap)

PYTORCH = "https://download.pytorch.org/whl"


@pytest.fixture
def root(tmp_path):
    for name in ("pyproject.toml", "constraints.txt", "Makefile"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


@pytest.fixture
def venv(root):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    return bootstrap.Venv(root)


def banner(cuda):
    return f"| NVIDIA-SMI 580.65.06    Driver Version: 580.65.06    CUDA Version: {cuda}     |"


@pytest.mark.parametrize(
    ("cuda", "capabilities", "device"),
    [
        ("13.0", "9.0\n9.0", "cuda13"),
        ("14.1", "12.0", "cuda13"),
        ("13.0", "7.5", "cuda13"),
        ("13.0", "8.0\n7.0", "cuda12"),
        ("12.8", "9.0", "cuda12"),
        ("11.4", "", "cpu"),
        ("N/A", "[N/A]", "cuda13"),
    ],
)
def test_cuda_suits_the_driver_and_the_oldest_gpu(cuda, capabilities, device):
    assert bootstrap.device_for_gpus(banner(cuda), capabilities) == device


@pytest.mark.parametrize(
    ("script", "device"),
    [
        (None, "cpu"),
        ("echo 'NVIDIA-SMI has failed'; exit 9", "cpu"),
        ("echo 'No devices found.'", "cpu"),
        (f"case $1 in -L) echo 'GPU 0: A100';; '') echo '{banner('12.4')}';; esac", "cuda12"),
    ],
)
def test_only_a_listed_gpu_counts(tmp_path, monkeypatch, script, device):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert bootstrap.detect_device() == device


@pytest.mark.parametrize(
    ("device", "offered", "expected"),
    [
        ("cpu", "2.13.0+cpu 2.13.0", "torch==2.13.0+cpu"),
        ("cpu", "2.14.0+cpu 2.13.0", f"torch==2.13.0+cpu --index-url {PYTORCH}/cpu"),
        ("cpu", "", f"torch==2.13.0+cpu --index-url {PYTORCH}/cpu"),
        ("cuda13", "2.13.0+cpu 2.13.0", "torch===2.13.0"),
        ("cuda13", "2.13.0+cu130", "torch==2.13.0+cu130"),
        ("cuda13", "2.13.0+cpu", f"torch==2.13.0+cu130 --index-url {PYTORCH}/cu130"),
        ("cuda12", "2.13.0", f"torch==2.13.0+cu126 --index-url {PYTORCH}/cu126"),
    ],
)
def test_torch_on_linux_is_one_exact_build(device, offered, expected):
    assert bootstrap.torch_request("2.13.0", device, offered.split(), "linux") == expected.split()


def test_torch_on_macos_is_the_plain_build():
    assert bootstrap.torch_request("2.13.0", "cpu", ["2.13.0"], "darwin") == ["torch==2.13.0"]


@pytest.mark.parametrize(
    ("installed", "devices"),
    [
        (None, []),
        ("2.12.0+cpu", []),
        ("2.13.0+cpu", ["cpu"]),
        ("2.13.0+cu126", ["cpu", "cuda12"]),
        ("2.13.0+cu132", ["cpu", "cuda13"]),
        ("2.13.0", ["cpu", "cuda13"]),
    ],
)
def test_an_installed_torch_is_kept_where_it_suits(installed, devices):
    suited = [d for d in bootstrap.TORCH_BUILDS if bootstrap.torch_suits(installed, "2.13.0", d)]
    assert suited == devices


@pytest.mark.parametrize(
    ("translated", "advice"), [(None, "Intel processor.*Colab"), ("1", "Rosetta.*arm64 Python")]
)
def test_an_intel_mac_is_told_before_anything_is_made(root, monkeypatch, translated, advice):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(bootstrap, "ask", lambda *command: translated)
    monkeypatch.setattr(bootstrap.platform, "machine", lambda: "x86_64")
    with pytest.raises(bootstrap.SetupError, match=advice):
        bootstrap.set_up(root, "auto", "auto")
    assert not (root / ".venv").exists()

    monkeypatch.setattr(bootstrap.platform, "machine", lambda: "arm64")
    bootstrap.refuse_intel_mac()


def test_set_up_is_redone_for_new_requirements_or_hardware(root):
    seen = [bootstrap.fingerprint(root, "cpu", "auto")]
    seen += [bootstrap.fingerprint(root, "cuda13", "auto")]
    seen += [bootstrap.fingerprint(root, "cpu", "wheel")]
    for name in ("pyproject.toml", "constraints.txt"):
        (root / name).write_text((root / name).read_text() + "# changed\n")
        seen += [bootstrap.fingerprint(root, "cpu", "auto")]
    assert len(set(seen)) == len(seen)


def test_activating_the_environment_changes_nothing(root, venv, monkeypatch):
    before = bootstrap.fingerprint(root, "cpu", "auto")
    (venv.path / "bin/mpiexec").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(venv.path / "bin"), prepend=os.pathsep)
    assert bootstrap.fingerprint(root, "cpu", "auto") == before


def test_only_a_finished_and_working_environment_is_current(venv):
    stamp = {"version": 1, "inputs": "abc"}
    assert not venv.is_current(stamp)
    (venv.path / bootstrap.STAMP).write_text('{"vers')
    assert not venv.is_current(stamp)
    (venv.path / bootstrap.STAMP).write_text(json.dumps(stamp))
    assert venv.is_current(stamp)
    assert not venv.is_current({**stamp, "inputs": "xyz"})
    venv.python.unlink()
    assert not venv.is_current(stamp)


def test_a_half_installed_package_is_forgotten(venv):
    (site,) = venv.path.glob("lib/python*/site-packages")
    for package, written in [("whole", ["RECORD", "INSTALLER"]), ("half", ["RECORD"])]:
        metadata = site / f"{package}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
        for name in written:
            (metadata / name).touch()
    assert venv.version_of("half") == "1.0"
    venv.forget_half_installed()
    assert (venv.version_of("whole"), venv.version_of("half")) == ("1.0", None)


@pytest.fixture
def our_venv():
    """The environment that runs these tests, which is only asked and never changed."""
    venv = bootstrap.Venv(ROOT)
    venv.python = Path(sys.executable)
    venv.install = lambda *arguments: pytest.fail(f"would install {arguments}")
    return venv


def test_a_working_mpi_is_kept(our_venv):
    assert re.fullmatch(r"[\w ]+ [\d.]+", bootstrap.provide_mpi(our_venv, "auto", "torch"))


def test_an_mpi_that_does_not_load_is_reported(our_venv, monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "/nowhere/libmpi.so")
    with pytest.raises(bootstrap.SetupError, match=r"(?s)does not work.*/nowhere/libmpi\.so"):
        bootstrap.provide_mpi(our_venv, "machine", "torch")


def test_a_launcher_of_lone_ranks_is_not_a_working_mpi(our_venv, tmp_path, monkeypatch):
    launcher = tmp_path / "mpiexec"
    launcher.write_text('#!/bin/sh\nshift $(($# - 3)); "$@"; "$@"\n')
    launcher.chmod(0o755)
    monkeypatch.setenv("COLLAB_MPIEXEC", str(launcher))
    works, detail = bootstrap.try_mpi(our_venv)
    assert not works
    assert detail.count("<ranks=1>") == 2


def test_a_folder_that_is_no_environment_is_not_cleared(root):
    (root / ".venv").mkdir()
    (root / ".venv/notes.txt").write_text("mine")
    with pytest.raises(bootstrap.SetupError, match="not a virtual environment"):
        bootstrap.Venv(root).create_or_repair()
    assert (root / ".venv/notes.txt").read_text() == "mine"


def test_a_python_that_cannot_make_environments_is_named(root, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(bootstrap.SetupError, match=r"false could not.*python3-venv"):
        bootstrap.Venv(root).create_or_repair()


@pytest.mark.parametrize(("python", "found"), [("./old", "Python 3.9.2"), ("./none", "missing")])
def test_make_explains_an_unusable_python(root, python, found):
    (root / "old").write_text('#!/bin/sh\n[ "$1" = --version ] && echo Python 3.9.2\n')
    (root / "old").chmod(0o755)
    command = ["make", "setup", f"PYTHON={python}"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode != 0
    assert f"needs Python 3.11 or newer, and {python} is {found}." in done.stderr


def test_every_requirement_is_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    names = {re.match(r"[\w-]+", line)[0] for group in groups for line in group}
    pinned = re.findall(r"^([\w-]+)==", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    left_to_torch = {"nvidia-nccl-cu12", "nvidia-nccl-cu13"}
    assert names - set(pinned) - left_to_torch == {project["name"]}
