"""Tables with known answers, shaped like those that the experiments produce."""

import numpy as np
import pandas as pd

from collab import parallel, simulation
from collab.communication.log import Event
from collab.costs import Link, cost
from collab.results import Result
from collab.results.bandwidth import with_bandwidths
from collab.results.trace.collect import from_logs

LINK = Link.parse("1 Gbit/s", "50 us")
LAPTOP = {"world_size": 4, "hosts": 1, "cpu": "Laptop CPU", "cores": 2, "oversubscribed": True}
LAPTOP |= {"device": "cpu", "gpu": None, "shared_gpu": False, "mpi": "MPICH 5.0.2"}


def bandwidth(methods=("fp32",), n=4, sizes=tuple(4**k for k in range(3, 14)), link=LINK, **env):
    rows = []
    for method in methods:
        for size in sizes:
            compressed = method == "1bit"
            algorithm = method if method in ("tree", "recursive-doubling") else None
            call = cost("allreduce", algorithm, size / 32 + 4 * n if compressed else size, n)
            codec = 2e-5 + size / 3e9 if compressed else 0.0
            seconds = call.seconds(link) + codec or 1e-5 + size / 1e10
            rows.append(
                {"method": method, "collective": "allreduce", "world_size": n, "transport": "mpi"}
                | {"link": str(link), "bytes": size, "seconds": seconds, "wire_bytes": call.bytes}
                | {"codec_seconds": codec, "seconds_low": 0.9 * seconds}
                | {"seconds_high": 1.3 * seconds, "compressed": compressed}
                | {"rounds": np.nan, "link_kept_up": True}
            )
    meta = {"kind": "bandwidth", "settings": {}, "environment": LAPTOP | {"world_size": n} | env}
    return Result(with_bandwidths(pd.DataFrame(rows)), meta)


def convergence(floors=(("fp32", 0.14), ("1bit", 0.15), ("1bit-no-ef", 2.0)), seeds=(0, 1, 2)):
    steps, runs = np.arange(0, 601, 10), []
    rng = np.random.default_rng(0)
    for method, floor in floors:
        for seed in seeds:
            loss = floor * (1 + 0.05 * seed) + (2.3 - floor) * np.exp(-steps / 90)
            error = rng.uniform(0.8, 1.2, len(steps)) * loss if method == "1bit" else np.nan
            runs.append(
                pd.DataFrame({"method": method, "seed": seed, "step": steps, "loss": loss}).assign(
                    worker_error_norm=error,
                    server_error_norm=error / 3,
                    total_bytes_sent=steps * (28800 if method == "fp32" else 900),
                    elapsed_seconds=steps * (0.003 + 0.0001 * seed),
                    accuracy=np.where(steps % 100 == 0, 1 - loss / 2.7, np.nan),
                )
            )
    settings = {"workload": "digits", "steps": 600, "scale": "rms"}
    meta = {"kind": "convergence", "settings": settings, "environment": LAPTOP}
    return Result(pd.concat(runs), meta)


def step_time():
    costs = {"fp32": (0, 25e6), "fp16": (0.006, 12.5e6), "1bit": (0.012, 0.78e6)}
    rows = [
        {"method": method, "link_gbit_s": speed, "compute_seconds": 0.02, "codec_seconds": codec}
        | {"wire_seconds": max(sent * 8e-9 / speed, sent / 2e9), "wire_bytes": sent}
        | {"link_kept_up": speed < 30}
        for method, (codec, sent) in costs.items()
        for speed in (1, 3, 10, 30, 100)
    ]
    settings = {"workload": "wide-mlp"}
    return Result(rows, {"kind": "step_time", "settings": settings, "environment": LAPTOP})


def trace(n=4):
    """Three steps in which rank 2 computes for 6 ms longer, and then one message."""
    logs = [[] for _ in range(n)]
    for rank, log in enumerate(logs):
        shared = {"group": "world", "group_size": n, "transport": "mpi", "queued": 0.0}
        for step in range(3):
            start, late = 0.015 * step, 0.006 * (rank == 2)
            log.append(Event("span", "backward", start, 0.004 + late))
            times = {"start": start + 0.004 + late, "seconds": 0.01 - late, "waited": 0.006 - late}
            sent = {"bytes": 4096, "bytes_sent": 6144, "sends": (((rank + 1) % n, 6144),)}
            log.append(Event("allreduce", "", call=str(step), **times, **sent, **shared))
        if rank < 2:
            times = {"start": 0.045, "seconds": 0.003, "waited": 0.0, "peer": 1 - rank}
            sent = {"bytes_sent": 30720, "sends": ((1, 30720),)} if rank == 0 else {}
            log.append(Event(("send", "recv")[rank], "", call="m", **times, **sent, **shared))
    return from_logs([(log, 0) for log in logs], Event._fields, "a", LAPTOP | {"world_size": n})


def buckets():
    rows = [
        {"method": method, "link": "1 Gbit/s", "bucket_bytes": 2**24 // count, "buckets": count}
        | {"backward_seconds": 0.1, "communication_seconds": sending, "naive_seconds": 0.26}
        | {"seconds": max(0.1, sending) + min(0.1, sending) / count}
        for method, wire in (("fp32", 0.13), ("1bit", 0.03))
        for count in (1, 4, 16, 64)
        for sending in [wire + count * 1e-3]
    ]
    return Result(rows, {"kind": "buckets", "environment": LAPTOP})


def memory(size=2**24):
    rows = [
        {"stage": stage, "world_size": n, "parameter_bytes": size, "trained_bytes": size}
        | {"held_bytes": size * held, "peak_bytes": size * (held + 0.5)}
        | {"bytes_sent": size * (2 + stage % 2) * (n - 1) / n}
        for n in (2, 4)
        for stage, held in enumerate((4, 2 + 2 / n, 1 + 3 / n, 4 / n))
    ]
    return Result(rows, {"kind": "memory", "environment": LAPTOP})


def expert_load():
    rows = [{"rank": k // 2, "expert": k, "tokens": 90 - 9 * k, "dropped": k % 3} for k in range(8)]
    return Result(rows, {"kind": "expert_load", "environment": LAPTOP})


def on_laptop(result):
    result.meta["environment"] = LAPTOP
    return result


def pipeline():
    return on_laptop(parallel.schedule("1f1b", 4, 8).plan())


def prediction():
    return on_laptop(simulation.Machine.named("dgx-h100").predict("allreduce", [8, 64]))


def layouts():
    return on_laptop(simulation.layouts("llama3-8b", "dgx-h100", gpus=8))


def dry_run():
    def step(comm):
        import torch

        comm.allreduce(torch.empty(4096, 4096) @ torch.empty(4096, 4096))

    return on_laptop(simulation.dry_run(step, ranks=8, machine="dgx-h100"))


def roofline():
    rows = [
        {"method": method, "bytes": 4**k, "moved_bytes": 6 * 4**k, "seconds": fixed + 4**k / rate}
        for method, fixed, rate in (("copy", 2e-6, 4e9), ("1bit", 6e-5, 3e9))
        for k in range(7, 14)
    ]
    return Result(rows, {"kind": "roofline", "environment": LAPTOP | {"world_size": 1}})
