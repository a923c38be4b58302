"""Tables with known answers, shaped like those that the experiments produce."""

import numpy as np
import pandas as pd

from collab.costs import Link, cost
from collab.results import Result
from collab.results.bandwidth import with_bandwidths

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
