"""The 1-bit allreduce beside DeepSpeed 0.17.6's own code and a plain float32 allreduce.

    python benchmarks/onebit.py                  # CPU: 2 ranks, 2^20 and 2^24 floats
    python benchmarks/onebit.py --device cuda    # needs a GPU: 1 rank, 2^16 to 2^28 floats, and
                                                 # 2 and 4 ranks that share it, 2^24 and 2^26

The first run installs DeepSpeed, without its dependencies, into a cache folder.
"""

import argparse
import runpy
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from ratios import print_target, print_times, use_one_gpu

import collab
from collab.communication import device as devices
from collab.compression import CompressedAllreduce, OneBit

DEEPSPEED = "deepspeed==0.17.6"
WARM_UP = 2
OURS, THEIRS = "collab 1-bit", "DeepSpeed 1-bit"
#: For a device and a rank count: the sizes as powers of two, and how many times as fast as which
#: other way ours should be there.
TARGETS: dict[tuple[str, int], dict[int, dict[str, float]]] = {
    ("cpu", 2): {20: {"mpi4py float32": 0.7}, 24: {THEIRS: 25, "mpi4py float32": 1.7}},
    ("cuda", 1): {power: {THEIRS: 12} for power in (16, 18, 20)} | {28: {"3 device copies": 0.9}},
    ("cuda", 2): {24: {THEIRS: 4}, 26: {THEIRS: 4}},
    ("cuda", 4): {24: {THEIRS: 4}, 26: {THEIRS: 4}},
}


def install_deepspeed(folder: Path, offline: bool) -> Path | None:
    runtime = folder / "deepspeed" / "runtime"
    if not (runtime / "comm" / "mpi.py").exists():
        if offline:
            print(f"{DEEPSPEED} is not in {folder}, so its rows and targets are left out")
            return None
        print(f"Installing {DEEPSPEED} into {folder}", flush=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", folder, DEEPSPEED], check=True)
    return runtime


def numpy_as_cupy() -> Any:
    import torch

    nothing = SimpleNamespace(use=lambda: None, synchronize=lambda: None)
    return SimpleNamespace(
        **{name: getattr(np, name) for name in ("packbits", "unpackbits", "split", "zeros")},
        from_dlpack=lambda capsule: torch.from_dlpack(capsule).numpy(),
        cuda=SimpleNamespace(Device=lambda index: nothing, get_current_stream=lambda: nothing),
    )


def deepspeed_reducer(comm: Any, runtime: Path, size: int) -> Callable[[Any], Any]:
    """Its two files, unchanged. Only several ranks on GPUs take its slower, host-staged path."""
    import torch

    on_gpu = comm.device != "cpu"
    with patch.dict(sys.modules, {"cupy": comm.xp if on_gpu else numpy_as_cupy()}):
        packing = SimpleNamespace(**runpy.run_path(str(runtime / "compression" / "cupy.py")))
        sys.modules["deepspeed.runtime.compression.cupy"] = packing  # type: ignore[assignment]
        backend_class = runpy.run_path(str(runtime / "comm" / "mpi.py"))["MpiBackend"]
    backend = backend_class(cuda_aware=not on_gpu or comm.size == 1)
    backend.comm = comm.mpi
    if on_gpu and comm.size == 1:  # what a CUDA-aware MPI would do, without needing one
        backend.comm = SimpleNamespace(Allgather=lambda x, out: comm.xp.copyto(out, x))
    errors = [torch.zeros(count, device=comm.device) for count in (size, size // comm.size)]
    index = torch.device(comm.device).index
    return lambda x: backend.compressed_allreduce(x, *errors, index)


def memory(comm: Any, x: Any) -> tuple[int, int]:
    """The bytes that a reducer holds, and the most that a later call takes on top of them."""
    reducer = CompressedAllreduce(comm, OneBit())
    if comm.device == "cpu":
        tracemalloc.start()
        reducer(x)
        state = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        reducer(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return state, peak - state
    pool = comm.xp.cuda.MemoryPool()
    with comm.xp.cuda.using_allocator(pool.malloc):
        reducer(x)
        state = pool.used_bytes()
        pool.free_all_blocks()
        reducer(x)
        return state, pool.total_bytes() - state


def measure(comm: Any, runtime: Path | None, size: int, repeats: int) -> dict[str, Any]:
    import torch
    from mpi4py import MPI

    on_gpu = comm.device != "cpu"
    device = devices.named(comm.device)
    device.make_current()
    wait = device.synchronize
    torch.manual_seed(comm.rank)
    source = torch.randn(size, device=comm.device)
    tensor = source.clone()
    array = device.as_array(tensor)
    ours = CompressedAllreduce(comm, OneBit())
    theirs = runtime and deepspeed_reducer(comm, runtime, size)

    # DeepSpeed sums its norms in float32, so its scales drift on long vectors, and a sign near
    # zero may then differ. The second call is compared too, as only that one uses the errors.
    differences = []
    for _ in range(2 if theirs else 0):
        got, expected = ours(source.clone()), theirs(source.clone())
        flipped = (got.sign() != expected.sign()).float().mean()
        differences += [float(flipped), float((got.abs() / expected.abs() - 1).abs().max())]
        del got, expected

    calls = {OURS: lambda: ours(array)}
    if theirs:
        calls[THEIRS] = lambda: theirs(tensor)
    if not on_gpu:
        calls["mpi4py float32"] = lambda: comm.mpi.Allreduce(MPI.IN_PLACE, array)
    if comm.size > 1:
        calls["collab float32"] = lambda: comm.allreduce(array)
    elif on_gpu:  # one rank reads and writes 24 bytes an element, and so do three copies
        calls["3 device copies"] = lambda: [tensor.copy_(source) for _ in range(3)]
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    in_kernels = []
    for _ in range(3):  # in turns, so that a busy spell on the machine slows all alike
        for name, call in calls.items():
            # Short calls are cheap to repeat, and noisy.
            for repeat in range(WARM_UP + repeats * (5 if size <= 2**20 else 1)):
                tensor.copy_(source)
                before = ours.codec_seconds
                wait()
                comm.mpi.Barrier()
                start = time.perf_counter()
                call()
                wait()
                slowest = comm.mpi.allreduce(time.perf_counter() - start, MPI.MAX)
                if repeat >= WARM_UP:
                    seconds[name].append(slowest)
                    if name == OURS:
                        in_kernels.append(ours.codec_seconds - before)
    tensor.copy_(source)
    return {
        "seconds": seconds,
        "kernels": comm.mpi.allreduce(statistics.median(in_kernels), MPI.MAX),
        "flipped": max(differences[::2], default=None),
        "scale": max(differences[1::2], default=None),
        "memory": memory(comm, array),
    }


def report(result: dict[str, Any], power: int, ranks: int, device: str) -> bool:
    print(f"\n2^{power} float32 values, {ranks} rank(s), {device}; slowest rank")
    medians = print_times(result["seconds"], OURS)
    print(
        f"  of ours, the kernels take {1e3 * result['kernels']:.3f} ms; the other "
        f"{1e3 * (medians[OURS] - result['kernels']):.3f} ms are the collectives and Python"
    )
    for name, least in TARGETS.get((device, ranks), {}).get(power, {}).items():
        if name in medians:
            print_target(f"Speed against {name}", medians[name] / medians[OURS], least=least)
    state, extra = result["memory"]
    print(
        f"  state is {state / 2**power / 4:.3f} times the input (limit {2.25 + 2 / ranks:.3f}); "
        f"a later call allocates at most {extra:,} bytes"
    )
    if THEIRS not in medians:
        return True
    agree = result["flipped"] < 5e-3 and result["scale"] < 5e-3
    print(
        f"  outputs {'agree' if agree else 'DO NOT AGREE'} with DeepSpeed's over two calls: "
        f"{result['flipped']:.1e} of the signs differ, and the scales by {result['scale']:.1e}"
    )
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, choices=[1, 2, 4, 8])
    parser.add_argument("--powers", type=int, nargs="+", help="sizes, as powers of two")
    parser.add_argument("--repeats", type=int, default=5, help="timed calls in each of 3 turns")
    parser.add_argument("--deepspeed", type=Path, default=Path.home() / ".cache/collab/deepspeed")
    parser.add_argument("--offline", action="store_true", help="do without DeepSpeed if absent")
    options = parser.parse_args()
    if min(options.powers or [6]) < 6 or options.repeats < 1:
        parser.error("powers start at 6, where nothing is padded, and repeats at 1")
    if options.device == "cuda":
        use_one_gpu()
    cases = {n: list(sizes) for (device, n), sizes in TARGETS.items() if device == options.device}
    if options.ranks:
        cases = {options.ranks: cases.get(options.ranks, [20, 24])}
    runtime = install_deepspeed(options.deepspeed.resolve(), options.offline)
    agreed = []
    for ranks, powers in cases.items():
        with collab.start(ranks, device=options.device, profile="") as cluster:
            for power in options.powers or powers:
                result = cluster.run(measure, runtime, 2**power, options.repeats)[0]
                agreed.append(report(result, power, ranks, options.device))
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
