"""ZeRO: memory and bytes against the formulas, and a step's time beside torch's own sharding.

python benchmarks/zero.py [--ranks 4] [--only memory|time]
"""

import argparse
import statistics
import time
import warnings
from typing import Any

import collab

WIDTH, LAYERS, BATCH, ROUNDS = 1024, 8, 256, 7
LINK = "3 Gbit/s"


def step_seconds(comm: Any) -> dict[str, float]:
    """Medians. The ways take turns, so that they all see the same noise."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from collab.experiments.workloads.models import mlp
    from collab.training import ShardedDataParallel

    def ours(**options: Any) -> Any:
        return ShardedDataParallel(mlp(*[WIDTH] * (LAYERS + 1)), comm, **options)

    collab.init_torch()
    warnings.filterwarnings("ignore", "torch.distributed runs on")  # its step gets no link
    mesh, fsdp = init_device_mesh("cpu", (comm.size,)), mlp(*[WIDTH] * (LAYERS + 1))
    for part in (*fsdp[::2], fsdp):
        fully_shard(part, mesh=mesh)
    ways = {
        "torch's fully_shard, on Gloo": (fsdp, None),
        "stage 2": (ours(stage=2), None),
        "stage 3": (ours(stage=3), None),
        "stage 3, symmetric": (ours(stage=3, symmetric=True), None),
        f"stage 3 on {LINK}, prefetch=0": (ours(stage=3, prefetch=0), LINK),
        f"stage 3 on {LINK}, prefetch=1": (ours(stage=3), LINK),
    }
    optimizers = {name: torch.optim.SGD(model.parameters()) for name, (model, _) in ways.items()}
    x, seconds = torch.randn(BATCH, WIDTH), {name: [] for name in ways}
    for _ in range(ROUNDS + 1):
        for name, (model, link) in ways.items():
            comm.barrier()
            began = time.perf_counter()
            with comm.link(link, warn=False):
                model(x).square().mean().backward()
                optimizers[name].step()
                optimizers[name].zero_grad()
            seconds[name].append(comm.allreduce(time.perf_counter() - began, "max"))
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, help="for memory; the times take two")
    parser.add_argument("--only", choices=["memory", "time"])
    options = parser.parse_args()
    if options.only != "time":
        with collab.start(options.ranks, "cpu") as cluster:
            table = collab.experiments.memory(cluster).against_formulas()
        columns = ["held_bytes", "held_formula", "peak_bytes", "bytes_sent", "sent_formula"]
        print("MiB for one rank")
        print((table.set_index(["world_size", "stage"])[columns] / 2**20).round(1).to_string())
    if options.only != "memory":
        with collab.start(2, "cpu") as cluster:
            print(f"A step on 2 ranks: {LAYERS} layers of width {WIDTH}, batch {BATCH}")
            for name, seconds in cluster.run(step_seconds)[0].items():
                print(f"  {name:36}{seconds * 1e3:8.1f} ms")


if __name__ == "__main__":
    main()
