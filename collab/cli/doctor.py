"""`collab doctor`: try each part of the set-up, and say how to mend what fails."""

import os
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import typer

import collab
from collab.errors import ClusterError, RankError

# Docker's default of 64 MiB is too little for several ranks.
_ENOUGH_SHARED_MEMORY = 256 << 20
_OK, _NOTE, _FAIL = "ok", "note", "FAIL"
# What the lessons, the notebook's kernel or the ranks import.
_LIBRARIES = (
    *("collab", "cloudpickle", "comm", "cupy", "IPython", "ipykernel", "ipyparallel", "ipywidgets"),
    *("matplotlib", "mpi4py", "numba", "numpy", "pandas", "psutil", "torch", "tqdm", "zmq"),
)


class Finding(NamedTuple):
    status: str
    subject: str
    detail: str
    remedy: str = ""


def doctor() -> None:
    """Check this folder, MPI, the GPUs and shared memory, and run a two-rank allreduce."""
    failed = False
    for check in (own_files, shared_memory, gpus, ranks):
        for status, subject, detail, remedy in check():
            typer.echo(f"{status:5}{subject:15}{detail}".replace("\n", "\n" + " " * 20))
            if remedy:
                typer.echo(f"{'':20}Remedy: {remedy}")
            failed |= status == _FAIL
        if failed and check is own_files:
            break  # the other checks might import such a file, and so run it
    if failed:
        raise typer.Exit(1)


def own_files() -> Iterator[Finding]:
    """Files that `import` would take for a library, here or beside notebooks one folder down."""
    here, ours = Path.cwd(), Path(collab.__file__).resolve()
    findings = []
    for folder in sorted({here, *(notebook.parent for notebook in here.glob("*/*.ipynb"))}):
        for file in sorted([*folder.glob("*.py"), *folder.glob("*/__init__.py")]):
            path = file if file.parent == folder else file.parent
            name, shown = path.name.removesuffix(".py"), path.relative_to(here)
            remedy = f"rename it, say to my_{path.name}, and restart the kernel"
            if name in _LIBRARIES and file.resolve() != ours:
                detail = f"`import {name}` loads {shown}, and not the library"
                findings.append(Finding(_FAIL, "your files", detail, remedy))
            elif name in sys.stdlib_module_names:
                detail = f"in a script beside it, {shown} hides Python's own {name}"
                findings.append(Finding(_NOTE, "your files", detail, remedy))
    yield from findings or [Finding(_OK, "your files", f"none in {here} hides a library")]


def shared_memory(folder: Path = Path("/dev/shm")) -> Iterator[Finding]:
    from collab.costs.units import format_bytes

    remedy = "free some space there, or start the container with --shm-size=1g"
    if not folder.is_dir():
        yield Finding(_NOTE, str(folder), "absent, so MPI keeps its shared memory elsewhere")
    elif not os.access(folder, os.W_OK):
        yield Finding(_FAIL, str(folder), "not writable", f"chmod 1777 {folder}, as root")
    elif (free := shutil.disk_usage(folder).free) < _ENOUGH_SHARED_MEMORY:
        yield Finding(_FAIL, str(folder), f"only {format_bytes(free)} free", remedy)
    else:
        yield Finding(_OK, str(folder), f"{format_bytes(free)} free")


def gpus() -> Iterator[Finding]:
    from collab.communication.device.hardware import gpu_count

    count = gpu_count()
    yield Finding(_OK if count else _NOTE, "GPUs", f"{count} visible" if count else "none visible")
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Finding(_FAIL, "torch", f"does not load: {error}", "run make setup in the checkout")
        return
    names = {distribution.name or "" for distribution in metadata.distributions()}
    cupys = sorted(name for name in names if name == "cupy" or name.startswith("cupy-cuda"))
    yield from cuda_builds(count, torch.__version__, torch.version.cuda, cupys)
    if count and len(cupys) == 1:
        yield from _cupy_and_nccl()


def cuda_builds(count: int, torch: str, cuda: str | None, cupys: list[str]) -> Iterator[Finding]:
    """Whether the builds of torch and CuPy suit `count` GPUs and each other."""
    if count and cuda is None:
        yield Finding(_FAIL, "torch", f"{torch} is a CPU build", "install a CUDA build of torch")
        return
    yield Finding(_OK, "torch", f"{torch}, for {f'CUDA {cuda}' if cuda else 'the CPU'}")
    if not count or cuda is None:
        yield Finding(_NOTE, "CuPy and NCCL", "not needed, as the ranks run on the CPU")
        return
    major = cuda.partition(".")[0]
    install = f"in the checkout, run pip install '.[cuda{major}]'"
    if not cupys:
        yield Finding(_FAIL, "CuPy", "not installed, so the GPUs go unused", install)
    elif cupys not in (["cupy"], [f"cupy-cuda{major}x"]):
        detail = f"{' and '.join(cupys)} installed, but torch uses CUDA {cuda}"
        yield Finding(_FAIL, "CuPy", detail, f"pip uninstall {' '.join(cupys)}; then, {install}")


def _cupy_and_nccl() -> Iterator[Finding]:
    from collab.communication.device import current_gpu

    try:
        gpu = current_gpu()
        gpu.xp.arange(2).sum().item()  # needs the driver, the runtime and NVRTC
        cupy, *numbers = gpu.versions()
    except Exception as error:
        remedy = "update the NVIDIA driver, or install torch and CuPy for the CUDA it supports"
        yield Finding(_FAIL, "CuPy", f"cannot run a kernel: {error}", remedy)
        return
    runtime, driver = (f"{number // 1000}.{number % 1000 // 10}" for number in numbers)
    yield Finding(_OK, "CuPy", f"{cupy}, for CUDA {runtime}; the driver has {driver}")
    try:
        number = gpu.nccl().get_version()
    except Exception as error:
        remedy = f"pip install nvidia-nccl-cu{runtime.partition('.')[0]}"
        yield Finding(_FAIL, "NCCL", f"does not load: {error}", remedy)
    else:
        yield Finding(_OK, "NCCL", f"{number // 10000}.{number // 100 % 100}.{number % 100}")


def ranks() -> Iterator[Finding]:
    """Find MPI, start two ranks and run an allreduce on them."""
    from collab.cluster.launcher import find_launcher, find_library

    subject = "MPI library"
    try:
        library = find_library()
        yield Finding(_OK, subject, f"{library} ({library.path})")
        subject = "launcher"
        launcher = find_launcher()
        with collab.start(2, profile="") as cluster:
            yield Finding(_OK, subject, f"{launcher.path} starts ranks 0 and 1 of 2")
            aware = cluster.run(_is_cuda_aware)[0]
            detail = "yes" if aware else "no, so MPI takes GPU arrays through host memory"
            yield Finding(_OK if aware else _NOTE, "CUDA-aware MPI", detail)
            for transport in ("mpi", "nccl") if cluster.device == "cuda" else ("mpi",):
                yield _try_allreduce(cluster, transport)
    except ClusterError as error:
        problem = str(error).replace(", and `collab doctor` checks the set-up", "")
        remedy = "use a launcher and a library from one MPI; make setup MPI=wheel brings both"
        yield Finding(_FAIL, subject, problem, remedy)


def _try_allreduce(cluster: "collab.Cluster", transport: str) -> Finding:
    try:
        totals: object = cluster.run(_allreduce, transport)
    except RankError as error:
        totals = error
    if totals == [3, 3]:
        return Finding(_OK, "allreduce", f"1 + 2 = 3 on two ranks, over {transport}")
    remedy = "rerun with NCCL_DEBUG=INFO" if transport == "nccl" else "try another MPI library"
    return Finding(_FAIL, "allreduce", f"over {transport}, 1 + 2 gave {totals}", remedy)


def _is_cuda_aware(comm: "collab.Communicator") -> bool:
    from collab.communication.backends.mpi import is_cuda_aware

    return is_cuda_aware()


def _allreduce(comm: "collab.Communicator", transport: str) -> float:
    with comm.using(transport):
        return float(comm.allreduce(comm.xp.full(1 << 18, comm.rank + 1, "float32")).mean())
