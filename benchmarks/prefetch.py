"""What prefetching gains for ZeRO-3, on a link where a layer's gather takes as long as its forward.

python benchmarks/prefetch.py [--ranks 2] [--link "400 Mbit/s"]
"""

import argparse
import statistics
import time
from typing import Any

import collab
from collab.costs.units import format_bandwidth

LAYERS, WIDTH, BATCH, ROUNDS = 8, 512, 1024, 9
LAYER_BYTES = 4 * WIDTH**2
BASELINE = "no prefetch"
WAYS: dict[str, dict[str, Any]] = {
    "no overlap at all": {"prefetch_bytes": 0, "sync_after_reduce": True},
    BASELINE: {"prefetch_bytes": 0},
    "prefetch 1 layer": {"prefetch_bytes": LAYER_BYTES},
    "prefetch (default)": {},
    "prefetch, keep half": {"keep_bytes": LAYERS // 2 * LAYER_BYTES},
}


def measure(comm: Any, link: str | None) -> tuple[str, dict[str, list[float]]]:
    """Seconds per step. The ways take turns, so that they all see the same noise."""
    import torch
    from torch import nn

    from collab import training

    x = torch.randn(BATCH, WIDTH)

    def new_module() -> nn.Module:
        torch.manual_seed(0)
        layers = [(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
        return nn.Sequential(*(part for layer in layers for part in layer))

    def timed(model: nn.Module, backward: bool = True) -> float:
        model.zero_grad()
        comm.barrier()
        began = time.perf_counter()
        loss = model(x).sum()
        if backward:
            loss.backward()
        return comm.allreduce(time.perf_counter() - began, "max")

    models = {"no communication": new_module()}
    if link is None:
        forward = min(timed(models["no communication"], backward=False) for _ in range(5))
        sent = LAYERS * LAYER_BYTES * (comm.size - 1) / comm.size
        link = format_bandwidth(sent / forward, bits=True)
    for name, options in WAYS.items():
        models[name] = training.compile(new_module(), comm, stage=3, **options)
    models["hooks, prefetch=1"] = training.ShardedDataParallel(new_module(), comm, stage=3)

    with comm.link(link):
        rounds = [[timed(model) for model in models.values()] for _ in range(1 + ROUNDS)]
    return link, {name: [each[i] for each in rounds[1:]] for i, name in enumerate(models)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--link", help="instead of the one that is matched to this machine")
    arguments = parser.parse_args()
    if arguments.ranks < 2:
        parser.error("--ranks must be at least 2, since one rank gathers nothing")
    with collab.start(arguments.ranks, "cpu") as cluster:
        print(cluster)
        link, seconds = cluster.run(measure, arguments.link)[0]
    print(f"{LAYERS} layers of {WIDTH}, batch {BATCH} for each rank, emulated {link}")
    print(f"forward and backward: median of {ROUNDS} rounds, and speed against {BASELINE}")
    for name, times in seconds.items():
        gains = [base / each for base, each in zip(seconds[BASELINE], times, strict=True)]
        print(
            f"  {name:22}{statistics.median(times) * 1e3:7.0f} ms{statistics.median(gains):7.2f}x"
            f"  ({min(gains):.2f} to {max(gains):.2f})"
        )


if __name__ == "__main__":
    main()
