"""Make or update .venv to suit this machine. The Makefile runs it; it needs no packages."""

import argparse
import fcntl
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTORCH_INDEX = "https://download.pytorch.org/whl"
# For the pinned torch: the builds on PyTorch's index, and the one PyPI serves to Linux.
TORCH_BUILDS = {"cpu": "cpu", "cuda12": "cu126", "cuda13": "cu130"}
PYPI_DEVICE = "cuda13"
STAMP = "collab-setup.json"
STAMP_VERSION = 1


class SetupError(Exception):
    """Set-up cannot go on; the message says what to do."""


def say(message: str) -> None:
    print(f"==> {message}", flush=True)


def ask(*command: str | Path, timeout: float = 300) -> str | None:
    """What a command prints, or None if it is missing, fails or hangs."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def refuse_intel_mac() -> None:
    """Before anything is made: pip would say only that it finds no such version of torch."""
    if (sys.platform, platform.machine()) != ("darwin", "x86_64"):
        return
    if ask("/usr/sbin/sysctl", "-n", "sysctl.proc_translated") == "1":
        raise SetupError(
            f"{sys.executable} is running as an Intel program, under Rosetta, and torch is built "
            "only for Apple silicon. Delete .venv if there is one, and name an arm64 Python, as in "
            "make lab PYTHON=/opt/homebrew/bin/python3"
        )
    raise SetupError(
        "this Mac has an Intel processor. torch's last release for those was 2.2, which is too old "
        "for collab. Use Colab or Binder, or Linux in a container or a virtual machine on this "
        "Mac: see docs/install.md"
    )


def detect_device() -> str:
    if not re.search(r"^GPU \d", ask("nvidia-smi", "-L", timeout=30) or "", re.MULTILINE):
        return "cpu"
    capabilities = ask("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader", timeout=30)
    return device_for_gpus(ask("nvidia-smi", timeout=30) or "", capabilities or "")


def device_for_gpus(banner: str, capabilities: str) -> str:
    """The newest CUDA that both the driver and every GPU can run, from nvidia-smi's output."""
    driver = re.search(r"CUDA [\w ]*Version\s*: (\d+)", banner)
    if driver and int(driver[1]) < 12:
        say(f"The NVIDIA driver runs CUDA {driver[1]} and torch needs 12, so the GPU is left out")
        return "cpu"
    before_turing = any(float(found) < 7.5 for found in re.findall(r"\d+\.\d+", capabilities))
    return "cuda12" if before_turing or (driver and driver[1] == "12") else "cuda13"


def torch_request(pin: str, device: str, offered: Sequence[str], system: str) -> list[str]:
    """pip's arguments for exactly one build of torch, given the configured index's versions."""
    if system == "darwin":
        return [f"torch=={pin}"]
    build = f"{pin}+{TORCH_BUILDS[device]}"
    if build in offered:
        return [f"torch=={build}"]
    if device == PYPI_DEVICE and pin in offered:
        return [f"torch==={pin}"]  # with ==, pip would prefer a +cpu build if it saw one
    return [f"torch=={build}", "--index-url", f"{PYTORCH_INDEX}/{TORCH_BUILDS[device]}"]


def torch_suits(installed: str | None, pin: str, device: str) -> bool:
    """A CUDA build also suits the CPU, so a visit to a login node does not undo a GPU set-up."""
    version, _, build = (installed or "").partition("+")
    if version != pin or device == "cpu":
        return version == pin
    return (build or TORCH_BUILDS[PYPI_DEVICE]).startswith(device.replace("cuda", "cu"))


def pinned_torch(root: Path) -> str:
    pin = re.search(r"^torch==([\d.]+)", (root / "constraints.txt").read_text(), re.MULTILINE)
    if not pin:
        raise SetupError("constraints.txt must pin torch, as in torch==2.13.0")
    return pin[1]


def fingerprint(root: Path, device: str, mpi: str) -> str:
    """Changes with anything that could change what set-up installs."""
    outside = [folder for folder in os.get_exec_path() if Path(folder) != root / ".venv/bin"]
    launcher = shutil.which("mpiexec", path=os.pathsep.join(outside))
    digest = hashlib.sha256(repr((str(root), device, mpi, launcher)).encode())
    for path in (root / "pyproject.toml", root / "constraints.txt", Path(__file__)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class Venv:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.path = root / ".venv"
        self.python = self.path / "bin/python"

    def evaluate(self, code: str) -> str | None:
        return ask(self.python, "-I", "-c", code)

    def runs(self) -> bool:
        check = "import sys; print(sys.version_info >= (3, 11) and sys.prefix != sys.base_prefix)"
        return self.evaluate(check) == "True"

    def is_current(self, wanted: dict[str, object]) -> bool:
        with suppress(OSError, ValueError):
            return json.loads((self.path / STAMP).read_text()) == wanted and self.runs()
        return False

    def version_of(self, package: str) -> str | None:
        return self.evaluate(f"from importlib.metadata import version; print(version({package!r}))")

    def create_or_repair(self) -> None:
        if not self.runs():
            ours = (self.path / "pyvenv.cfg").exists()
            if not ours and any(path.is_file() for path in self.path.rglob("*")):
                raise SetupError(f"{self.path} is not a virtual environment; move it away")
            say(f"Making .venv with Python {sys.version.split()[0]}")
            ask(sys.executable, "-m", "venv", "--clear", "--without-pip", self.path)
        self.forget_half_installed()
        if ask(self.python, "-m", "pip", "--version") is not None:
            return
        # Debian ships ensurepip apart from Python, but the machine's pip may be able to stand in.
        borrowed = [sys.executable, "-m", "pip", "--python", str(self.python), "install", "pip"]
        if ask(self.python, "-m", "ensurepip") is None and ask(*borrowed) is None:
            raise SetupError(
                f"{sys.executable} could not make a virtual environment with pip in {self.path}. "
                "On Debian and Ubuntu, install python3-venv; or name another Python with PYTHON=..."
            )

    def forget_half_installed(self) -> None:
        """pip trusts a package's metadata even if it was stopped before the package's last file."""
        for metadata in self.path.glob("lib/python*/site-packages/*.dist-info"):
            if not all((metadata / name).exists() for name in ("INSTALLER", "RECORD")):
                shutil.rmtree(metadata)

    def install(self, *arguments: str, hint: str = "") -> None:
        command = [str(self.python), "-m", "pip", "install", "--disable-pip-version-check"]
        command += ["--prefer-binary", "--constraint", "constraints.txt", *arguments]
        if subprocess.run(command, cwd=self.root).returncode != 0:
            raise SetupError(
                f"pip could not install {' '.join(arguments)}; its reason is above. "
                f"{hint}Run make again to go on from here."
            )


def install_torch(venv: Venv, device: str) -> str:
    """Install torch alone, and return a requirement that holds pip to that very build."""
    pin = pinned_torch(venv.root)
    if not torch_suits(venv.version_of("torch"), pin, device):
        listing = ask(venv.python, "-m", "pip", "index", "versions", "torch") or ""
        available = re.search(r"^Available versions: (.*)", listing, re.MULTILINE)
        request = torch_request(
            pin, device, available[1].split(", ") if available else [], sys.platform
        )
        say(f"Installing {' '.join(request)}")
        hint = "If that index is out of reach, set PIP_FIND_LINKS to a folder with the wheel. "
        venv.install("--no-deps", *request, hint=hint if "--index-url" in request else "")
    return f"torch==={venv.version_of('torch')}"


def cupy_extra(venv: Venv) -> str:
    cuda = venv.evaluate("import torch; print(torch.version.cuda)") or "unknown"
    extra = f"cuda{cuda.partition('.')[0]}"
    if extra not in TORCH_BUILDS:
        raise SetupError(f"no CuPy matches this torch, whose CUDA is {cuda}; try DEVICE=cpu")
    # Every cupy-* package owns the same files, so two cannot share an environment.
    for other in TORCH_BUILDS.keys() - {extra, "cpu"}:
        if venv.version_of(f"cupy-{other}x"):
            raise SetupError(f".venv has the CuPy for {other}; delete .venv to move to {extra}")
    return extra


def try_mpi(venv: Venv) -> tuple[bool, str]:
    """Whether a two-rank job runs, with the library's name or the reason why not."""
    script = Path(__file__).with_name("try_mpi.py")
    done = subprocess.run([venv.python, script], capture_output=True, text=True)
    if done.returncode != 0:  # no fault of the MPI's, so no reason to replace it
        raise SetupError(f"collab is installed but does not run:\n{done.stderr}")
    outcome = json.loads(done.stdout.splitlines()[-1])
    return outcome["works"], outcome["detail"]


def provide_mpi(venv: Venv, choice: str, torch: str) -> str:
    if choice != "wheel":
        works, detail = try_mpi(venv)
        if works:
            return detail
        if choice == "machine":
            raise SetupError(f"this machine's MPI does not work:\n{detail}")
        say("This machine has no working MPI (make setup MPI=machine shows why)")
    say("Installing the MPICH wheel")
    venv.install("--quiet", "--editable", ".[mpi]", torch)
    works, detail = try_mpi(venv)
    if not works:
        raise SetupError(f"a two-rank job fails even with the MPICH wheel installed:\n{detail}")
    return detail


def set_up(root: Path, device: str, mpi: str) -> None:
    refuse_intel_mac()
    venv = Venv(root)
    device = detect_device() if device == "auto" else device
    stamp: dict[str, object] = {"version": STAMP_VERSION, "inputs": fingerprint(root, device, mpi)}
    if venv.is_current(stamp):
        return
    # The stamp is written last, so an interrupted run is taken up by the next.
    (venv.path / STAMP).unlink(missing_ok=True)
    venv.create_or_repair()
    torch = install_torch(venv, device)
    say("Installing collab and what it needs, which takes a few minutes the first time")
    venv.install("--editable", ".[dev]", torch)
    if device != "cpu":
        extra = cupy_extra(venv)
        say(f"Installing CuPy ({extra})")
        venv.install("--editable", f".[{extra}]", torch)
    library = provide_mpi(venv, mpi, torch)
    (venv.path / STAMP).write_text(json.dumps(stamp))
    say(f"Ready: {torch.replace('===', ' ')} for {device}, {library}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["auto", *TORCH_BUILDS], default="auto")
    parser.add_argument("--mpi", choices=["auto", "machine", "wheel"], default="auto")
    options = parser.parse_args()
    try:
        with Path(__file__).open() as lock:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)  # a second make waits for the first
            set_up(ROOT, options.device, options.mpi)
    except (SetupError, OSError) as error:
        sys.exit(f"Set-up failed: {error}")
    except KeyboardInterrupt:
        sys.exit("Set-up was interrupted. Run make again to go on from here.")


if __name__ == "__main__":
    main()
