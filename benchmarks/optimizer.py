"""OneBitAdam's step after the freeze beside torch's fused Adam: one rank, 2^24 parameters.

    python benchmarks/optimizer.py                  # CPU: on one thread, and on all cores
    python benchmarks/optimizer.py --device cuda    # needs a GPU

One rank has nothing to send, but it runs every kernel and serves the whole vector, of which each
of n ranks serves an n-th. The exit status is 1 if the fused and the plain step disagree.
"""

import argparse
import statistics
import sys
import time
import warnings
from functools import partial
from typing import Any

from ratios import print_target, print_times, use_one_gpu

import collab
from collab.communication import device as devices
from collab.communication.device.hardware import usable_cores
from collab.compression import CompressedAllreduce, OneBit

OURS, ADAM, UNFUSED = "OneBitAdam", "torch Adam(fused=True)", "OneBitAdam, in torch operations"
FREEZE_STEP, WARM_UP = 1, 2


class Opaque(CompressedAllreduce):
    """The same kernels, in a reducer that the optimizer cannot see into."""


def new_params(device: str, size: int, count: int) -> list[Any]:
    import torch

    generator = torch.Generator().manual_seed(0)
    params = []
    for values in torch.rand(2, size, generator=generator).sub_(0.5).tensor_split(count, dim=1):
        params.append(torch.nn.Parameter(values[0].to(device, copy=True)))
        params[-1].grad = values[1].to(device, copy=True)
    return params


def measure(comm: Any, size: int, count: int, threads: int, repeats: int) -> dict[str, Any]:
    import torch

    from collab.training import FreezeWarning, OneBitAdam

    warnings.simplefilter("ignore", FreezeWarning)
    torch.set_num_threads(threads)
    wait = devices.named(comm.device).synchronize
    params = {name: new_params(comm.device, size, count) for name in (OURS, ADAM, UNFUSED)}
    one_bit_adam = partial(OneBitAdam, comm=comm, freeze_step=FREEZE_STEP)
    optimizers = {
        OURS: one_bit_adam(params[OURS]),
        ADAM: torch.optim.Adam(params[ADAM], fused=True),
        UNFUSED: one_bit_adam(params[UNFUSED], reducer=partial(Opaque, compressor=OneBit())),
    }
    for _ in range(FREEZE_STEP + 2):  # the second compressed step is the first with errors
        for optimizer in optimizers.values():
            optimizer.step()
    pairs = zip(params[OURS], params[UNFUSED], strict=True)
    apart = sum(int(((left - right).abs() > 1e-5).sum()) for left, right in pairs)

    seconds: dict[str, list[float]] = {name: [] for name in optimizers}
    in_kernels = []
    for _ in range(3):  # in turns, so that a busy spell on the machine slows all alike
        for name, optimizer in optimizers.items():
            for repeat in range(WARM_UP + repeats):
                before = optimizers[OURS].codec_seconds
                wait()
                start = time.perf_counter()
                optimizer.step()
                wait()
                if repeat >= WARM_UP:
                    seconds[name].append(time.perf_counter() - start)
                    if name == OURS:
                        in_kernels.append(optimizer.codec_seconds - before)
    assert optimizers[OURS].phase == "compressed" and not optimizers[OURS].skipped_steps
    return {"seconds": seconds, "kernels": statistics.median(in_kernels), "apart": apart / size}


def report(result: dict[str, Any], where: str) -> bool:
    print(f"\nOne step on {where}")
    medians = print_times(result["seconds"], OURS)
    print(
        f"  of ours, the kernels take {1e3 * result['kernels']:.3f} ms; the other "
        f"{1e3 * (medians[OURS] - result['kernels']):.3f} ms are Python"
    )
    print_target("Time against fused Adam", medians[OURS] / medians[ADAM], most=1.5)
    agree = result["apart"] < 1e-4  # rounding may turn the sign of a value next to zero
    print(
        f"  the fused and the plain step {'agree' if agree else 'DO NOT AGREE'}: "
        f"{result['apart']:.1e} of the parameters differ after two"
    )
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--power", type=int, default=24, help="parameters, as a power of two")
    parser.add_argument("--tensors", type=int, default=100)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, usable_cores()}))
    parser.add_argument("--repeats", type=int, default=7, help="timed steps in each of 3 turns")
    options = parser.parse_args()
    if min(options.power, options.tensors, options.repeats, *options.threads) < 1:
        parser.error("power, tensors, threads and repeats start at 1")
    if on_gpu := options.device == "cuda":
        use_one_gpu()
    print(f"2^{options.power} float32 parameters in {options.tensors} tensors, one rank")
    agreed = []
    with collab.start(1, device=options.device, profile="") as cluster:
        for threads in options.threads[: 1 if on_gpu else None]:
            settings = (2**options.power, options.tensors, threads, options.repeats)
            where = "the GPU" if on_gpu else f"{threads} CPU thread(s)"
            agreed.append(report(cluster.run(measure, *settings)[0], where))
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
