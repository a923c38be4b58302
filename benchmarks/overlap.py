"""How much communication DataParallel hides, and how it compares with stock DDP.

python benchmarks/overlap.py [--ranks 2] [--rounds 5] [--only overlap|ddp]

The ways take turns in every round, so that they all see the same noise.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import collab
from collab.costs import Link
from collab.experiments.on_ranks.buckets import three_ways
from collab.experiments.on_ranks.together import timed

LEAST_HIDDEN = 0.6
MODELS = ("tiny MLP", "deep MLP", "wide MLP", "transformer")
CASES = {
    "batch 512": ("large batch", "fp32", False),
    "batch 512, 1-bit": ("large batch", "1bit", False),
    "batch 512, from_torch": ("large batch", "fp32", True),
    # The cores' own share of the communication, which cannot be hidden, is four times as large.
    "batch 128": ("deep MLP", "fp32", False),
}


def build(name: str, device: str) -> tuple[Any, Callable[[Any], Any]]:
    """A model, and the loss of a fixed batch."""
    import torch

    from collab.experiments.workloads.models import mlp, transformer

    torch.manual_seed(0)
    if name == "transformer":
        model, x = transformer(96, 64, 128, 4, 4), torch.randint(96, (4, 64))
    else:
        widths, rows = {
            "tiny MLP": ((64, 64, 10), 32),
            "deep MLP": ((512,) * 17, 128),
            "large batch": ((512,) * 17, 512),
            "wide MLP": ((64, 2048, 2048, 10), 32),
        }[name]
        model, x = mlp(*widths), torch.randn(rows, widths[0])

    def loss(wrapped: Any) -> Any:
        wrapped.zero_grad()
        return wrapped(x.to(device)).square().mean()

    return model.to(device), loss


def hidden(comm: Any, name: str, reducer: str, over_torch: bool, rounds: int) -> tuple[str, Any]:
    """Slow the link until the buckets take as long as the backward pass, and then time both."""
    from collab.training import DataParallel

    if over_torch:
        collab.init_torch()
        warnings.filterwarnings("ignore", "torch.distributed runs on")  # only through `comm`
        comm = collab.from_torch()
    net, loss = build(name, comm.device)
    model = DataParallel(net, comm, bucket_bytes="1 MiB", reducer=reducer)
    sample = partial(three_ways, model, partial(loss, model))
    loss(model).backward()
    before = comm.bytes_sent
    samples = [sample()]
    sent = comm.broadcast((comm.bytes_sent - before) / 2)
    speeds, speed = [], sent / samples[0][0]
    for _ in range(1 + rounds):
        with comm.link(Link(speed), warn=False):
            samples.append(sample())
        speeds.append(speed)
        # Copies and checks take time too, and the machine's own speed drifts.
        backward = statistics.median(times[0] for times in samples[-3:])
        beside_the_link = min(samples[-1][1] - sent / speed, backward / 2)
        speed = sent / (backward - beside_the_link)
    return f"{statistics.median(speeds) * 8e-9:.2f} Gbit/s", samples[2:]


def against_ddp(comm: Any, name: str, rounds: int) -> dict[str, list[float]]:
    """Seconds of a forward and a backward pass, every wrapper with its defaults, and no link."""
    from torch.nn.parallel import DistributedDataParallel

    from collab.training import DataParallel, NaiveDataParallel

    collab.init_torch()
    loss = build(name, comm.device)[1]
    wrappers: dict[str, Callable[[Any], Any]] = {
        "stock DDP": DistributedDataParallel,
        "DataParallel": partial(DataParallel, comm=comm),
        "from_torch": partial(DataParallel, comm=collab.from_torch()),
        "naive": partial(NaiveDataParallel, comm=comm),
    }
    models = {label: wrap(build(name, comm.device)[0]) for label, wrap in wrappers.items()}
    steps = 20 if name == "tiny MLP" else 1

    def train(model: Any) -> None:
        for _ in range(steps):
            loss(model).backward()

    seconds: dict[str, list[float]] = {label: [] for label in models}
    for _ in range(2 + rounds):
        for label, model in models.items():
            seconds[label].append(timed(comm, partial(train, model)) / steps)
    return {label: times[2:] for label, times in seconds.items()}


def report_overlap(cluster: Any, rounds: int) -> None:
    print(f"\nA deep MLP in buckets of 1 MiB. Target: {LEAST_HIDDEN:.0%} hidden in the first row.")
    print(f"{'':28}{'emulated link':>14}{'backward':>10}{'buckets':>10}{'both':>10}{'hidden':>8}")
    for label, case in CASES.items():
        link, samples = cluster.run(hidden, *case, rounds)[0]
        share = statistics.median(1 - (both - alone) / sent for alone, sent, both in samples)
        times = (statistics.median(column) for column in zip(*samples, strict=True))
        print(f"{label:28}{link:>14}", *(f"{t * 1e3:6.1f} ms" for t in times), f"{share:7.0%}")


def report_ddp(cluster: Any, rounds: int) -> None:
    print("\nA step without a link, and its ratio to stock DDP's. Target: 1 for DataParallel.")
    for name in MODELS:
        seconds = cluster.run(against_ddp, name, rounds)[0]
        if name == MODELS[0]:
            print(" " * 12, *(f"{label:>17}" for label in seconds))
        cells = []
        for times in seconds.values():
            pairs = zip(times, seconds["stock DDP"], strict=True)
            ratio = statistics.median(own / stock for own, stock in pairs)
            cells.append(f"{statistics.median(times) * 1e3:8.2f} ms {ratio:4.2f}x")
        print(f"{name:12}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["overlap", "ddp"])
    options = parser.parse_args()
    if options.ranks < 2 or options.rounds < 1:
        parser.error("it takes at least two ranks and one round")
    with collab.start(options.ranks) as cluster:
        print(
            f"{cluster}\nMedians of {options.rounds} rounds, and of three times that against DDP."
        )
        if options.only != "ddp":
            report_overlap(cluster, options.rounds)
        if options.only != "overlap":
            report_ddp(cluster, 3 * options.rounds)


if __name__ == "__main__":
    main()
