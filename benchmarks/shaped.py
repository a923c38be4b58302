"""Two ranks joined by a real link of a chosen speed: veth and tbf, in namespaces of their own."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from collab.cluster.launcher import find_launcher
from collab.costs.units import parse_bandwidth

# Holds one of TCP's 64 KiB batches. With less, tbf cuts them up, and then every frame is
# acknowledged by itself, unlike behind a real network card.
BURST = 72_000
INTERFACE = "wire"


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def joined_namespaces(congestion: str) -> Iterator[list[str]]:
    names = [f"collab-link-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        peer = ("peer", "name", INTERFACE, "netns", names[1])
        ip("-n", names[0], "link", "add", INTERFACE, "type", "veth", *peer)
        for rank, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{rank + 1}/30", "dev", INTERFACE)
            ip("-n", name, "link", "set", INTERFACE, "up")
            route = (f"192.0.2.{2 - rank}", "dev", INTERFACE, "congctl", congestion)
            ip("-n", name, "route", "add", *route)
        yield names


def shape(rate: str, burst: int) -> None:
    """Limit what leaves this namespace."""
    tbf = f"tbf rate {parse_bandwidth(rate) * 8:.0f}bit burst {burst} latency 100ms"
    subprocess.run(["tc", "qdisc", "replace", "dev", INTERFACE, "root", *tbf.split()], check=True)


def run_all(commands: Sequence[Sequence[str]], environment: dict[str, str]) -> None:
    """If one fails, the others are ended, since they would wait for it."""
    with ExitStack() as cleanup:
        jobs = []
        for command in commands:
            jobs.append(cleanup.enter_context(subprocess.Popen(command, env=environment)))
            cleanup.callback(jobs[-1].terminate)
        while (codes := [job.poll() for job in jobs]) != [0] * len(jobs):
            if any(codes):
                sys.exit("A rank failed.")
            time.sleep(0.2)


def run_on_link(command: Sequence[str], congestion: str = "cubic") -> None:
    """Run `command --rank R` at either end. It needs Linux, root, ip and tc."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the namespaces are removed
    environment = find_launcher().environment(2, "cpu") | {"GLOO_SOCKET_IFNAME": INTERFACE}
    with joined_namespaces(congestion) as names:
        commands = [
            ["ip", "netns", "exec", name, *command, "--rank", str(rank)]
            for rank, name in enumerate(names)
        ]
        run_all(commands, environment)


def join(rank: int, folder: Path) -> None:
    """Set up torch.distributed over the link."""
    import torch.distributed as dist

    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
