"""A tensor-parallel step and a pipeline's step, beside torch's own over Gloo, on two ranks.

python benchmarks/parallel.py [--only tensor|pipeline]
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

from ratios import print_target, print_times

import collab

# Width and rows of the batch. Calls dominate the first, and arithmetic the second.
SIZES = {"small": (128, 128), "large": (768, 512)}
BLOCKS, MICROBATCHES, WARM_UP, ROUNDS = 4, 4, 3, 25
Way = tuple[Any, Callable[[], Any]]  # a module, and its forward and backward pass


def blocks(width: int) -> Any:
    import torch
    from torch import nn

    torch.manual_seed(0)
    pairs = [(nn.Linear(width, 2 * width), nn.Linear(2 * width, width)) for _ in range(BLOCKS)]
    return nn.Sequential(*(nn.Sequential(up, nn.GELU(), down) for up, down in pairs))


def tensor(comm: Any, x: Any, y: Any) -> dict[str, Way]:
    from torch.distributed import init_device_mesh
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )
    from torch.nn.functional import mse_loss

    from collab.parallel import ColumnParallel, RowParallel

    ours, theirs = blocks(x.shape[1]), blocks(x.shape[1])
    for block in ours:
        block[0], block[2] = ColumnParallel(block[0], comm), RowParallel(block[2], comm)
    plan = {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()}
    parallelize_module(theirs, init_device_mesh("cpu", (comm.size,)), plan)
    return {
        "collab": (ours, lambda: mse_loss(ours(x), y).backward()),
        "torch's DTensor": (theirs, lambda: mse_loss(theirs(x), y).backward()),
    }


def pipeline(comm: Any, x: Any, y: Any) -> dict[str, Way]:
    import torch
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B
    from torch.nn.functional import mse_loss

    from collab.parallel import Pipeline

    mine = slice(comm.rank * BLOCKS // comm.size, (comm.rank + 1) * BLOCKS // comm.size)
    ours = Pipeline(blocks(x.shape[1])[mine], comm, microbatches=MICROBATCHES)
    theirs = blocks(x.shape[1])[mine]
    stage = PipelineStage(theirs, comm.rank, comm.size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICROBATCHES, mse_loss)

    def their_step() -> None:
        schedule.step(x) if comm.rank == 0 else schedule.step(target=y, return_outputs=False)

    return {
        "collab": (ours, lambda: ours.step(x, y, mse_loss)),
        "torch's pipelining": (theirs, their_step),
    }


def step_seconds(comm: Any, kind: Any, width: int, rows: int) -> dict[str, list[float]]:
    """The slower rank's. The ways take turns, so that they see the same noise."""
    import torch

    collab.init_torch()
    torch.manual_seed(1)
    ways = kind(comm, *torch.randn(2, rows, width))
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(WARM_UP + ROUNDS):
        for name, (module, step) in ways.items():
            module.zero_grad()
            comm.barrier()
            began = time.perf_counter()
            step()
            seconds[name].append(float(comm.allreduce(time.perf_counter() - began, "max")))
    # Both have done the same work.
    ours, theirs = ([p.grad for p in module.parameters()] for module, _ in ways.values())
    torch.testing.assert_close(ours, [getattr(g, "to_local", g.detach)() for g in theirs])
    return {name: times[WARM_UP:] for name, times in seconds.items()}


def main() -> None:
    kinds = {"tensor": tensor, "pipeline": pipeline}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(kinds))
    only = parser.parse_args().only
    with collab.start(2, "cpu") as cluster:
        for kind in [only] if only else kinds:
            for size, (width, rows) in SIZES.items():
                print(f"{kind}, {size}: {BLOCKS} MLPs of width {width}, {rows} rows")
                seconds = cluster.run(step_seconds, kinds[kind], width, rows)[0]
                ours, theirs = print_times(seconds, "collab").values()
                print_target("a step against torch's over Gloo", ours / theirs, most=1)


if __name__ == "__main__":
    main()
