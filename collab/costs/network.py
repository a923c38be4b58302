"""Nodes of GPUs on two levels of network, and the time that a collective takes on them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from collab.arguments import require_amount, require_count, require_name
from collab.costs import nccl
from collab.costs.collectives import BROADCAST, COLLECTIVES, REDUCE, Collective
from collab.costs.links import Link
from collab.costs.nccl import Tuning
from collab.costs.units import as_bytes

MOST_GPUS = 1_000_000
Ranks = int | Iterable[int]
# torch writes "all_reduce", and NCCL "ReduceScatter".
_BY_LETTERS = {name.replace("_", ""): name for name in COLLECTIVES}

# The GPU, what each GPU can send within its node, and the port of a node of eight.
PRESETS = {
    "dgx-a100": ("A100", "300 GB/s", "1600 Gbit/s"),
    "dgx-h100": ("H100", "450 GB/s", "3200 Gbit/s"),
    "dgx-b200": ("B200", "900 GB/s", "3200 Gbit/s"),
    "ethernet": ("A100", "300 GB/s", "ethernet-100g"),
}
# What validation found. The tests work these figures out again.
_ERROR_OF_NCCLS_MODEL = (
    "Collectives are priced by NCCL's own model. Against published allreduces it is within 13% at "
    "1 GiB, and up to 4.3 times too quick at 1 MiB."
)
_ERROR_OF_A_FIT = (
    "For comparison, a fit to 8 and 32 GPUs of Polaris had median errors of 6% to 15% at 1,024, "
    "from 1 MiB up, and of up to 58% for a collective that was left out of it."
)


@dataclass(frozen=True)
class Network:
    """The part of a `collab.simulation.Machine` that prices calls."""

    gpu_name: str  # NCCL's limits depend on it
    gpus_per_node: int
    within_node: Link
    network: Link
    name: str
    tuning: Tuning | None
    basis: str  # what it was fitted to, if it was

    def seconds(self, collective: str, nbytes: float | str, ranks: Ranks) -> float:
        """The predicted time of one call. `nbytes` is the larger of a rank's two buffers.

        `ranks` counts consecutive ranks, or lists their numbers: `range(0, 1024, 8)`, or the two
        ends of a send. Ranks that are half of a node get half of its port.
        """
        return min(self.candidates(collective, nbytes, ranks).values())

    def candidates(self, collective: str, nbytes: float | str, ranks: Ranks) -> dict[str, float]:
        """The seconds of each algorithm and protocol, such as "tree LL". The cheapest is used."""
        collective = _BY_LETTERS.get(str(collective).lower().replace("_", ""), collective)
        require_name("collective", collective, COLLECTIVES)
        size = as_bytes(nbytes)
        require_amount("nbytes", size, zero=True)
        if isinstance(ranks, Iterable) and not isinstance(ranks, range | str):
            ranks = tuple(ranks)
        n, nodes, local = _placement(ranks, self.gpus_per_node)
        if n == 1:
            return {"nothing to send": 0.0}
        if self.tuning is None:
            link = self.network if nodes > 1 else self.within_node
            return _as_emulated(COLLECTIVES[collective], size, n, local, link)
        port = self.network.bandwidth * local / self.gpus_per_node
        caps = nccl.CAPS.get(self.gpu_name, nccl.ANY_GPU)
        group = nccl.Group(
            n, nodes, local, self.within_node, port, self.network.latency, caps, self.tuning
        )
        return nccl.candidates(group, collective, size)

    @property
    def accuracy(self) -> str:
        """Where its times of collectives come from, and the error that validation found."""
        if self.tuning is None:
            error = "Collectives take what the textbook algorithm would on this link."
        else:
            error = _ERROR_OF_A_FIT if self.basis else _ERROR_OF_NCCLS_MODEL
        return f"{self.basis} {error}".lstrip()

    @property
    def hardware(self) -> str:
        """Its nodes, in words."""
        gpus = f"{self.gpus_per_node} {self.gpu_name or 'GPU'}"
        inside = f"s a node at {self.within_node}" if self.gpus_per_node > 1 else " a node"
        return f"{gpus}{inside}, with a port of {self.network}"

    def __str__(self) -> str:
        return f"{self.name} ({self.hardware})"


def preset(name: str) -> Network:
    """One of `PRESETS`, such as "dgx-h100"."""
    require_name("machine", name, PRESETS)
    gpu, within_node, port = PRESETS[name]
    return Network(gpu, 8, Link.parse(within_node), Link.parse(port), name, Tuning(), "")


def _as_emulated(row: Collective, size: float, n: int, local: int, link: Link) -> dict[str, float]:
    """The textbook algorithm's time, or longer if a node's `local` ranks crowd its port."""
    cost, crowd = row.usual_cost(n, size), 0.0
    if row in (BROADCAST, REDUCE) and BROADCAST.via:  # the same tree, in either direction
        children = [child for rank in range(local) for child in BROADCAST.via(rank, n, 0)]
        crowd = size * sum(child >= local for child in children)
    elif row.via is None and not (row.in_place or row.from_root or row.to_root):
        crowd = local * (n - local) * size / n
    seconds = cost.rounds * link.latency + max(cost.bytes, crowd) / link.bandwidth
    return {next(iter(row.algorithms), "tree"): seconds}


@lru_cache(maxsize=256, typed=True)
def _placement(ranks: Ranks, gpus_per_node: int) -> tuple[int, int, int]:
    """How many ranks there are, on how many nodes, and how many on the fullest node."""
    if not isinstance(ranks, range | tuple):
        n = require_count("ranks", ranks, most=MOST_GPUS)
        return n, -(-n // gpus_per_node), min(n, gpus_per_node)
    if ranks[MOST_GPUS:]:
        raise ValueError(f"a call has at most {MOST_GPUS:,} ranks")
    is_plain = isinstance(ranks, range) and min(ranks.start, ranks.stop) >= 0
    numbers = ranks if is_plain else {require_count("a rank's number", rank, 0) for rank in ranks}
    if not numbers:
        raise ValueError("ranks is empty; give a count, or the ranks' numbers")
    on_node = Counter(rank // gpus_per_node for rank in numbers)
    return len(numbers), len(on_node), max(on_node.values())
