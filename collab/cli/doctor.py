"""`collab doctor`: try each part of the set-up, and say how to mend what fails."""

import os
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import typer

from collab.errors import ClusterError, RankError

# Docker's default of 64 MiB is too little for several ranks.
_ENOUGH_SHARED_MEMORY = 256 << 20
_OK, _NOTE, _FAIL = "ok", "note", "FAIL"


class Finding(NamedTuple):
    status: str
    subject: str
    detail: str
    remedy: str = ""


def doctor() -> None:
    """Check MPI, the GPUs and shared memory, and run a two-rank allreduce."""
    failed = False
    for check in (shared_memory, gpus, ranks):
        for status, subject, detail, remedy in check():
            typer.echo(f"{status:5}{subject:15}{detail}".replace("\n", "\n" + " " * 20))
            if remedy:
                typer.echo(f"{'':20}Remedy: {remedy}")
            failed |= status == _FAIL
    if failed:
        raise typer.Exit(1)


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
    from collab.communication.devices import gpu_count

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
    try:
        import cupy

        cupy.arange(2).sum().item()  # needs the driver, the runtime and NVRTC
        runtime, driver = (
            cupy.cuda.runtime.runtimeGetVersion(),
            cupy.cuda.runtime.driverGetVersion(),
        )
    except Exception as error:
        remedy = "update the NVIDIA driver, or install torch and CuPy for the CUDA it supports"
        yield Finding(_FAIL, "CuPy", f"cannot run a kernel: {error}", remedy)
        return
    runtime, driver = (f"{number // 1000}.{number % 1000 // 10}" for number in (runtime, driver))
    yield Finding(_OK, "CuPy", f"{cupy.__version__}, for CUDA {runtime}; the driver has {driver}")
    try:
        from cupy.cuda import nccl

        number = nccl.get_version()
    except Exception as error:
        remedy = f"pip install nvidia-nccl-cu{runtime.partition('.')[0]}"
        yield Finding(_FAIL, "NCCL", f"does not load: {error}", remedy)
    else:
        yield Finding(_OK, "NCCL", f"{number // 10000}.{number // 100 % 100}.{number % 100}")


def ranks() -> Iterator[Finding]:
    from collab.cluster import start
    from collab.cluster.launcher import find_launcher, find_library

    subject = "MPI library"
    try:
        library = find_library()
        yield Finding(_OK, subject, f"{library} ({library.path})")
        subject = "launcher"
        launcher = find_launcher()
        with start(2, profile="") as cluster:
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


def _try_allreduce(cluster: Any, transport: str) -> Finding:
    try:
        totals: object = cluster.run(_allreduce, transport)
    except RankError as error:
        totals = error
    if totals == [3, 3]:
        return Finding(_OK, "allreduce", f"1 + 2 = 3 on two ranks, over {transport}")
    remedy = "rerun with NCCL_DEBUG=INFO" if transport == "nccl" else "try another MPI library"
    return Finding(_FAIL, "allreduce", f"over {transport}, 1 + 2 gave {totals}", remedy)


def _is_cuda_aware(comm: Any) -> bool:
    from collab.communication.transports.mpi import is_cuda_aware

    return is_cuda_aware()


def _allreduce(comm: Any, transport: str) -> float:
    with comm.using(transport):
        return float(comm.allreduce(comm.xp.full(1 << 18, comm.rank + 1, "float32")).mean())
