"""A step of stock DDP on collab's backend and on Gloo. The target is to be no slower.

python benchmarks/torch_backend.py [--ranks 2]
"""

import argparse
from time import perf_counter

from ratios import print_target, print_times

import collab
from collab import Communicator

# The widths of an MLP, and the rows of a rank's batch.
MODELS = {"4.3 M parameters": ([64, 2048, 2048, 10], 32), "0.5 M": ([256] * 9, 64)}
TURNS, STEPS, WARM_UP = 5, 20, 4


def step_seconds(comm: Communicator, backend: str, widths: list[int], rows: int) -> list[float]:
    import torch

    from collab.experiments.workloads.models import mlp

    collab.init_torch(backend)
    model = torch.nn.parallel.DistributedDataParallel(mlp(*widths))
    optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(rows, widths[0])
    seconds = []
    for _ in range(WARM_UP + STEPS):
        comm.barrier()
        began = perf_counter()
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(comm.allreduce(perf_counter() - began, "max"))
    return seconds[WARM_UP:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    with collab.start(parser.parse_args().ranks, "cpu") as cluster:
        for name, model in MODELS.items():
            seconds: dict[str, list[float]] = {"collab": [], "gloo": []}
            for _ in range(TURNS):  # so that both see the same noise
                for backend, samples in seconds.items():
                    samples += cluster.run(step_seconds, backend, *model)[0]
            print(f"{name}, on {cluster.size} ranks")
            medians = print_times(seconds, "collab")
            print_target("collab's time over Gloo's", medians["collab"] / medians["gloo"], most=1)


if __name__ == "__main__":
    main()
