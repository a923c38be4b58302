"""Whether a replay predicts a run: record on one emulated link, and predict one ten times slower.

python benchmarks/replay.py [--ranks 2] [--link "2 Gbit/s"]
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from typing import Any

import collab
from collab.costs import Link
from collab.results.trace import TraceResult

LAYERS, WIDTH, BATCH, STEPS, ROUNDS = 8, 512, 512, 2, 5
SLOWER, TARGET = 10, 0.10
WAYS = ("data parallel", "ZeRO-3", "pipeline", "torch's DDP")


def steps_of(comm: Any) -> dict[str, Callable[[], Any]]:
    import torch
    from torch import nn

    from collab import parallel, training

    def layers(count: int) -> nn.Module:
        pairs = [(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count)]
        return nn.Sequential(*(part for pair in pairs for part in pair))

    def step_of(model: nn.Module) -> Callable[[], Any]:
        return lambda: (model.zero_grad(), model(x).sum().backward())

    collab.init_torch("collab")
    x, batch = torch.randn(BATCH, WIDTH), torch.randn(4 * BATCH, WIDTH)
    pipeline = parallel.Pipeline(layers(2), comm, microbatches=4)
    steps = [
        step_of(training.DataParallel(layers(LAYERS), comm, bucket_bytes="2 MiB")),
        step_of(training.ShardedDataParallel(layers(LAYERS), comm, stage=3)),
        lambda: pipeline.step(batch, batch, nn.functional.mse_loss),
        step_of(nn.parallel.DistributedDataParallel(layers(LAYERS), bucket_cap_mb=2)),
    ]
    for step in steps * 3:
        step()
    return dict(zip(WAYS, steps, strict=True))


def prepare(comm: Any) -> None:
    from collab.cluster.shipping import namespace

    namespace()["steps"] = steps_of(comm)


def run(comm: Any, steps: dict[str, Callable[[], Any]], way: str, link: Link) -> None:
    comm.barrier()
    comm.log.clear()
    comm.log.start()
    with comm.link(link, warn=False), comm.log.span("steps"):
        for _ in range(STEPS):
            steps[way]()
    comm.log.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--link", default="2 Gbit/s", help="the link to record on")
    arguments = parser.parse_args()
    if arguments.ranks < 2:
        parser.error("--ranks must be at least 2, since one rank sends nothing")
    fast = Link.parse(arguments.link)
    slow = Link(fast.bandwidth / SLOWER, fast.latency * SLOWER)
    errors = []
    with collab.start(arguments.ranks, "cpu") as cluster:
        cluster.run(prepare)

        def trace(way: str, link: Link) -> TraceResult:
            cluster.run(run, cluster.ref("steps"), way, link)
            return cluster.trace()

        print(f"{cluster}\nms a step, recorded at {fast} and predicted for {slow}")
        print(f"medians of {ROUNDS} rounds; 'back' predicts the recording from the slower run")
        names = ("recorded", "predicted", "measured", "error", "worst", "back")
        print(f"  {'':15}" + "".join(f"{name:>11}" for name in names))
        for way in WAYS:
            rounds = []
            for _ in range(ROUNDS):
                first, second = trace(way, fast), trace(way, slow)
                traces = first, first.replay(slow), second, second.replay(fast)
                rounds.append([1e3 * each.seconds / STEPS for each in traces])
            recorded, predicted, measured, back = map(statistics.median, zip(*rounds, strict=True))
            errors.append(predicted / measured - 1)
            worst = max((each[1] / each[2] - 1 for each in rounds), key=abs)
            times = f"{recorded:11.1f}{predicted:11.1f}{measured:11.1f}"
            print(f"  {way:15}{times}{errors[-1]:+11.1%}{worst:+11.1%}{back / recorded - 1:+11.1%}")
    is_met = max(map(abs, errors)) <= TARGET
    print(f"The target is an error of at most {TARGET:.0%}: {'met' if is_met else 'MISSED'}")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
